const { findProgram } = require('./processes');

/** `describe`, for a suite that is skipped by name where one of these programs is missing. */
exports.needs = (...programs) => {
  const missing = programs.filter((program) => !findProgram(program));
  return (title, suite) =>
    missing.length > 0
      ? describe.skip(`${title} (needs ${missing.join(', ')})`, suite)
      : describe(title, suite);
};
