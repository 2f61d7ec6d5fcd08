const { readFileSync } = require('node:fs');

/** The effects that guarded-app.js has had. */
exports.readLedger = (file) =>
  readFileSync(file, { encoding: 'utf8', flag: 'a+' })
    .split('\n')
    .filter(Boolean)
    .map((line) => JSON.parse(line));
