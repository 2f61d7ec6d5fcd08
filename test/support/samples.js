const { readdirSync, readFileSync } = require('node:fs');
const { join } = require('node:path');
const { ROOT } = require('./processes');

const PAGES = [
  'README.md',
  'README.zh-CN.md',
  ...readdirSync(join(ROOT, 'docs'))
    .filter((name) => name.endsWith('.md'))
    .map((name) => `docs/${name}`),
];

/** Every code sample in the docs, with its page and the heading above it. */
const samples = PAGES.flatMap((page) => {
  const text = readFileSync(join(ROOT, page), 'utf8');
  return [...text.matchAll(/^```[jt]s\n([^]*?)^```/gm)].map(({ 1: code, index }) => ({
    page,
    heading: text
      .slice(0, index)
      .match(/^##? .*/gm)
      .at(-1)
      .replace(/^#+ /, ''),
    code,
  }));
});

const sample = (heading) => samples.find((each) => each.heading === heading).code;

module.exports = { PAGES, sample, samples };
