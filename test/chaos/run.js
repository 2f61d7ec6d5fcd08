// Sends submissions and their duplicates to three app processes, while killing and pausing them and cutting
// their Redis connections. Then checks every answer against the ledger of effects.
const { rmSync } = require('node:fs');
const http = require('node:http');
const { join } = require('node:path');
const { text } = require('node:stream/consumers');
const { parseArgs } = require('node:util');
const { cookiesFrom } = require('../support/cookies');
const { readLedger } = require('../support/ledger');
const { freePort, sleep, startServer, tempDir } = require('../support/processes');
const { startProxy } = require('../support/proxy');
const { startRedis } = require('../support/redis');
const { findViolations } = require('./check');

const { values: flags } = parseArgs({
  options: {
    seed: { type: 'string', default: '1' },
    requests: { type: 'string', default: '100000' },
    seconds: { type: 'string', default: '300' },
    'non-atomic': { type: 'boolean', default: false },
  },
});

/** The seed fixes each submission and the order of faults. How they interleave is up to the machine. */
function seeded(name) {
  const bytes = require('node:crypto').createHash('sha512').update(`${flags.seed}:${name}`).digest();
  let next = 0;
  const below = (limit) => bytes[next++ % bytes.length] % limit;
  return { below, pick: (list) => list[below(list.length)] };
}

const agent = new http.Agent({ keepAlive: true });

function send(app, path, headers, body) {
  return new Promise((resolve) => {
    const options = {
      agent,
      host: '127.0.0.1',
      port: app.port,
      path,
      method: body ? 'POST' : 'GET',
      headers,
      signal: AbortSignal.timeout(10_000),
    };
    const lost = () => resolve({ told: 'no answer' });
    const request = http.request(options, (response) => {
      const { statusCode, headers: got } = response;
      const told =
        got['submission-rejected'] ?? (got['idempotent-replayed'] ? 'replayed' : String(statusCode));
      text(response).then(
        (raw) =>
          resolve({
            told,
            cookie: cookiesFrom(got),
            unconfirmed: 'token-unconfirmed' in got,
            body: statusCode === 200 ? JSON.parse(raw) : {},
          }),
        lost,
      );
    });
    request.on('error', lost).end(body && JSON.stringify(body));
  });
}

async function submit(apps, name, buyer, answers) {
  const { below, pick } = seeded(name);
  const path = pick(['/form', '/form', '/key', '/key', '/lock', '/once']);
  const body = {
    name,
    delayMs: pick([0, 0, 2, 10]),
    ending: pick([...Array(18).fill('return'), 'throw early', 'throw late']),
  };
  let tokenStored = true;
  if (path === '/form') {
    const page = await send(pick(apps), path, { cookie: buyer.cookie });
    if (page.told !== '200') return;
    buyer.cookie = page.cookie ?? buyer.cookie;
    body.subToken = page.body.token;
    tokenStored = !page.unconfirmed;
  }
  let sent = 0;
  async function attempt() {
    const request = `${name}.${sent++}`;
    const version = (path === '/form' || path === '/key') && below(10) === 0 ? 'edited' : 'original';
    const headers = {
      cookie: buyer.cookie,
      request,
      'idempotency-key': name,
      'content-type': 'application/json',
      refuse: below(12) ? '' : 'yes',
    };
    answers.push({
      sentAt: Date.now(),
      tokenStored,
      name,
      path,
      request,
      version,
      ...(await send(pick(apps), path, headers, { ...body, version })),
    });
  }
  for (let wave = 0; wave < 2; wave++) await Promise.all(Array.from({ length: 1 + below(4) }, attempt));
}

const FAULTS = {
  async kill(app) {
    await app.process.stop();
    await app.start();
  },
  async pause(app) {
    app.process.signal('SIGSTOP');
    await sleep(800);
    app.process.signal('SIGCONT');
  },
  cut: (app) => app.link.cut(),
  async 'lose replies'(app) {
    app.link.mute = true;
    await sleep(50);
    app.link.cut();
    app.link.mute = false;
  },
  async 'cut off'(app) {
    app.link.down = true;
    app.link.cut();
    await sleep(900);
    app.link.down = false;
  },
};

const count = (list) =>
  Object.fromEntries(
    [...new Set(list)].sort().map((kind) => [kind, list.filter((each) => each === kind).length]),
  );

async function main(cleanups) {
  const dir = tempDir();
  const redis = await startRedis();
  cleanups.push(redis.stop, () => rmSync(dir, { recursive: true }));
  const ledger = join(dir, 'ledger');
  const apps = [];
  for (let i = 0; i < 3; i++) {
    const app = { port: await freePort(), link: await startProxy(redis.port) };
    const env = {
      PORT: app.port,
      REDIS_PORT: app.link.port,
      LEDGER: ledger,
      NON_ATOMIC: flags['non-atomic'] ? 'yes' : '',
    };
    app.start = async () => void (app.process = await startServer(['test/fixtures/guarded-app.js'], env));
    await app.start();
    apps.push(app);
    cleanups.unshift(() => app.process.stop(), app.link.stop);
  }

  const answers = [];
  const faults = [];
  const started = Date.now();
  const running = () =>
    answers.length < Number(flags.requests) && Date.now() - started < flags.seconds * 1000;
  let submissions = 0;
  async function shop() {
    const buyer = { cookie: '' };
    while (running()) await submit(apps, `s${submissions++}`, buyer, answers);
  }
  async function disturb() {
    const kinds = Object.keys(FAULTS);
    while (running()) {
      const { below, pick } = seeded(`fault${faults.length}`);
      await sleep(100 + below(200));
      faults.push(kinds[faults.length % kinds.length]);
      await FAULTS[faults.at(-1)](pick(apps));
    }
  }
  await Promise.all([disturb(), ...Array.from({ length: 24 }, shop)]);
  for (const app of apps) await app.process.stop();

  const effects = readLedger(ledger);
  const violations = findViolations(answers, effects);
  if (answers.length < Number(flags.requests))
    violations.push(`only ${answers.length} requests in the time allowed`);
  const report = {
    seed: flags.seed,
    seconds: Math.round((Date.now() - started) / 1000),
    requests: answers.length,
    submissions,
    effects: effects.length,
    faults: count(faults),
    answers: count(answers.map(({ told }) => told)),
    violations: violations.length,
    examples: violations.slice(0, 5),
  };
  console.log(JSON.stringify(report, null, 2));
  process.exitCode = violations.length > 0 ? 1 : 0;
}

const cleanups = [() => agent.destroy()];
void main(cleanups).finally(async () => {
  for (const cleanup of cleanups) await cleanup();
});
