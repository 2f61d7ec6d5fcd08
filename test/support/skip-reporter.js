/** Names every skipped suite. Under REQUIRE_ALL, a skip fails the run. */
module.exports = class SkipReporter {
  #error;

  onRunComplete(_contexts, { testResults, numPassedTests, numFailedTests, numPendingTests }) {
    const skipped = new Set();
    for (const test of testResults.flatMap((file) => file.testResults)) {
      const suite = test.ancestorTitles.find((title) => title.includes('(needs '));
      if (test.status === 'pending' && (suite || process.env.REQUIRE_ALL))
        skipped.add(suite ?? test.fullName);
    }
    for (const suite of skipped) console.log(`Skipped: ${suite}`);
    if (skipped.size > 0) console.log('"npm run test:all" installs what these need.');
    if (skipped.size > 0 && process.env.REQUIRE_ALL) this.#error = new Error('Some suites were skipped.');
    console.log(`${numPassedTests} passed, ${numFailedTests} failed, ${numPendingTests} skipped`);
  }

  getLastError() {
    return this.#error;
  }
};
