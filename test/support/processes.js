const { spawn } = require('node:child_process');
const { once } = require('node:events');
const { existsSync, mkdtempSync } = require('node:fs');
const { createServer } = require('node:net');
const { tmpdir } = require('node:os');
const { delimiter, join } = require('node:path');
const { setTimeout: sleep } = require('node:timers/promises');

const ROOT = join(__dirname, '../..');

const findProgram = (name) =>
  process.env.PATH.split(delimiter)
    .map((dir) => join(dir, name))
    .find((file) => existsSync(file));

const tempDir = () => mkdtempSync(join(tmpdir(), 'subtoken-'));

/** Below the range that outgoing connections take, so that a stopped server can have its port again. */
let nextPort = 12_000 + Math.floor(Math.random() * 18_000);

async function freePort() {
  const port = nextPort++;
  const server = createServer().listen(port, '127.0.0.1');
  try {
    await once(server, 'listening');
  } catch {
    return freePort();
  }
  await once(server.close(), 'close');
  return port;
}

/** Repeats `check` until it gives something truthy, and returns that. */
async function until(check, timeoutMs = 15_000) {
  const deadline = Date.now() + timeoutMs;
  for (;;) {
    let failure;
    try {
      const value = await check();
      if (value) return value;
    } catch (error) {
      failure = error;
    }
    if (Date.now() > deadline) throw new Error(`Timed out waiting for ${String(check)}`, { cause: failure });
    await sleep(20);
  }
}

/** Starts a program and waits until its output matches `ready`. */
async function start(command, args, ready, { env, cwd = ROOT, timeoutMs = 30_000 } = {}) {
  const child = spawn(command, args, {
    cwd,
    env: { ...process.env, ...env },
    stdio: ['ignore', 'pipe', 'pipe'],
  });
  const exited = once(child, 'exit');
  const program = {
    pid: child.pid,
    output: '',
    exited,
    signal: (name) => child.kill(name),
    stop: (signal = 'SIGKILL') => (child.kill(signal), exited),
  };
  for (const stream of [child.stdout, child.stderr]) stream.on('data', (data) => (program.output += data));
  await until(() => ready.test(program.output) || child.exitCode !== null, timeoutMs).catch(() => {});
  program.match = ready.exec(program.output);
  if (program.match) return program;
  await program.stop();
  throw new Error(`${command} did not start:\n${program.output}`);
}

/** Starts a Node program that prints the loopback URL it serves. */
async function startServer(args, env) {
  const program = await start(process.execPath, args, /http:\/\/127\.0\.0\.1:\d+/, { env });
  return Object.assign(program, { url: program.match[0] });
}

module.exports = { ROOT, findProgram, freePort, sleep, start, startServer, tempDir, until };
