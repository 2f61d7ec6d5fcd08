/** An SVG of labelled bars in microseconds, in groups that share one scale. */
exports.chart = function chart(title, groups) {
  const largest = Math.max(...Object.values(groups).flatMap((bars) => bars.map(({ value }) => value)));
  let y = 28;
  const parts = [`<text x="16" y="${y}" font-size="16" font-weight="bold">${title}</text>`];
  for (const [name, bars] of Object.entries(groups)) {
    parts.push(`<text x="16" y="${(y += 36)}" font-weight="bold">${name}</text>`);
    for (const { label, value, ours } of bars) {
      const width = Math.max(1, Math.round((400 * value) / largest));
      parts.push(
        `<text x="150" y="${(y += 26)}" text-anchor="end">${label}</text>`,
        `<rect x="160" y="${y - 14}" width="${width}" height="18" fill="${ours ? '#21663f' : '#a3abb5'}"/>`,
        `<text x="${168 + width}" y="${y}">${Math.round(value)} µs</text>`,
      );
    }
  }
  return `<svg xmlns="http://www.w3.org/2000/svg" width="640" height="${y + 20}" font-family="sans-serif" font-size="14" fill="#1d2430">
<rect width="100%" height="100%" fill="#fff"/>
${parts.join('\n')}
</svg>
`;
};
