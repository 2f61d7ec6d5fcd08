const { rmSync } = require('node:fs');
const { join } = require('node:path');
const { startServer, tempDir } = require('./processes');

/** A database file for each test, and real shop processes on it that stop when the test ends. */
exports.useShops = function useShops() {
  let dir;
  const shops = {
    running: [],
    async start(env) {
      const settings = { PORT: '0', REDIS_URL: '', AMQP_URL: '', DATABASE_FILE: shops.databaseFile, ...env };
      shops.running.push(await startServer(['--import', 'tsx', 'example/server.ts'], settings));
      return shops.running.at(-1);
    },
  };
  beforeEach(() => void (shops.databaseFile = join((dir = tempDir()), 'shop.db')));
  afterEach(async () => {
    await Promise.all(shops.running.splice(0).map((shop) => shop.stop()));
    rmSync(dir, { recursive: true });
  });
  return shops;
};
