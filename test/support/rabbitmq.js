const { existsSync, rmSync, writeFileSync } = require('node:fs');
const { join } = require('node:path');
const { freePort, start, tempDir } = require('./processes');

/** Debian's command on PATH is a wrapper that insists on the system's own user and directories. */
const DEBIAN_SERVER = '/usr/lib/rabbitmq/bin/rabbitmq-server';

/** A broker with its own directory, ports and port mapper, all on loopback. */
exports.startRabbit = async function startRabbit() {
  const dir = tempDir();
  const [port, distPort, epmdPort] = [await freePort(), await freePort(), await freePort()];
  const epmd = await start(
    'epmd',
    ['-d', '-address', '127.0.0.1', '-port', String(epmdPort)],
    /epmd running/,
  );
  writeFileSync(join(dir, 'plugins'), '[].');
  const env = {
    HOME: dir,
    ERL_EPMD_PORT: epmdPort,
    RABBITMQ_NODENAME: 'subtoken@localhost',
    RABBITMQ_NODE_IP_ADDRESS: '127.0.0.1',
    RABBITMQ_NODE_PORT: port,
    RABBITMQ_DIST_PORT: distPort,
    RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS: '-kernel inet_dist_use_interface {127,0,0,1} -start_epmd false',
    RABBITMQ_MNESIA_BASE: dir,
    RABBITMQ_LOG_BASE: dir,
    RABBITMQ_ENABLED_PLUGINS_FILE: join(dir, 'plugins'),
  };
  const command = existsSync(DEBIAN_SERVER) ? DEBIAN_SERVER : 'rabbitmq-server';
  const broker = await start(command, [], /completed with \d+ plugins/, {
    env,
    cwd: dir,
    timeoutMs: 90_000,
  }).catch(async (error) => {
    await epmd.stop();
    throw error;
  });
  return {
    url: `amqp://127.0.0.1:${port}`,
    async stop() {
      await broker.stop('SIGTERM');
      await epmd.stop();
      rmSync(dir, { recursive: true, force: true });
    },
  };
};
