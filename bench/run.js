// Compares the guards with their peers. Options: --rounds, --seconds, --only <pattern of sides>, --chart <file>.
const { writeFileSync } = require('node:fs');
const { cpus } = require('node:os');
const { parseArgs } = require('node:util');
const { startRedis } = require('../test/support/redis');
const { chart } = require('./chart');
const { figure, info, measure, median, OTHER_CORE, pinSelf, spread, startApp, table } = require('./harness');
const { JOBS } = require('./jobs');
const { drive } = require('./load');

const { values: flags } = parseArgs({
  options: {
    rounds: { type: 'string', default: '7' },
    seconds: { type: 'string', default: '3' },
    only: { type: 'string' },
    chart: { type: 'string' },
  },
});

const API = ['unguarded', 'idempotencyKey', 'node-idempotency', 'Powertools'];
const FORMS = [
  'unguarded form',
  'formToken',
  'textbook',
  'koa-csrf',
  'formToken, store.sessions',
  'textbook, stock koa-redis',
  'unguarded, store.sessions',
];
const WARM_UP_MS = 4000;

/** For each "job: side", a sample from each round. */
const samples = {};

/** A new process each round, so that no side keeps a lucky or unlucky compilation. */
async function runSide(redis, side) {
  await redis.admin.flushall();
  const app = await startApp('app.js', [side, redis.port], 64);
  const { connections } = app;
  for (const name of API.includes(side) ? ['fresh', 'replayed'] : ['form']) {
    const job = await JOBS[name](connections);
    await drive(connections, job, name === 'replayed' ? WARM_UP_MS / 4 : WARM_UP_MS);
    const sample = await measure(app, [redis], connections, job, flags.seconds * 1000);
    await drive(connections.slice(0, 1), job, WARM_UP_MS / 2);
    sample.latencyUs = (await measure(app, [redis], connections.slice(0, 1), job, 1000)).latencyUs;
    if (name === 'fresh' && side !== 'unguarded') sample.bytes = await bytesPerKey(redis, connections, job);
    (samples[`${name}: ${side}`] ??= []).push(sample);
  }
  await app.stop();
}

/** The same number of keys for every side, since Redis's tables grow in steps. */
async function bytesPerKey(redis, connections, job) {
  await redis.admin.flushall();
  const before = await info([redis], 'used_memory');
  for (let i = 0; i < 220; i++) await Promise.all(connections.map(job));
  return ((await info([redis], 'used_memory')) - before) / (await redis.admin.dbsize());
}

const column = (row, field) => samples[row]?.map((sample) => sample[field]) ?? [];
const baseOf = (row) => (row.startsWith('form') ? 'form: unguarded form' : `${row.split(':')[0]}: unguarded`);
const added = (row) => column(row, 'cpuUs').map((cpu, round) => cpu - column(baseOf(row), 'cpuUs')[round]);
const ratio = (ours, theirs) =>
  spread(
    ours.map((value, round) => value / theirs[round]),
    2,
  );

function report() {
  const rows = Object.keys(samples).sort((a, b) => a.split(':')[0].localeCompare(b.split(':')[0]));
  const cells = (row) => [
    row,
    spread(column(row, 'rate')),
    figure(median(column(row, 'appUs')), 1),
    figure(median(column(row, 'redisUs')), 1),
    row === baseOf(row) ? '' : spread(added(row), 1),
    spread(column(row, 'latencyUs')),
    column(row, 'bytes')[0] ? figure(median(column(row, 'bytes'))) : '',
  ];
  console.log(
    table(
      ['job: side', 'per second', 'app µs', 'Redis µs', 'added µs', 'alone, µs', 'bytes per key'],
      rows.map(cells),
    ),
  );
  if (flags.only) return;

  const better = (job, of) =>
    API.slice(2)
      .map((side) => of(`${job}: ${side}`))
      .sort((a, b) => median(a) - median(b))[0];
  const latency = (row) => column(row, 'latencyUs');
  const [stack, stock] = ['form: formToken, store.sessions', 'form: textbook, stock koa-redis'];
  console.log(
    table(
      ['measure', 'ratio', 'goal'],
      [
        [
          'fresh key: added CPU, to the better peer',
          ratio(added('fresh: idempotencyKey'), better('fresh', added)),
          'at most 0.33',
        ],
        [
          'replay: rate, to the unguarded route',
          ratio(column('replayed: idempotencyKey', 'rate'), column('replayed: unguarded', 'rate')),
          'at least 1',
        ],
        [
          'form: added CPU, to the textbook token',
          ratio(added('form: formToken'), added('form: textbook')),
          'at most 0.5',
        ],
        [
          'form, whole stack: rate, to the textbook token',
          ratio(column(stack, 'rate'), column(stock, 'rate')),
          'at least 1.7',
        ],
        [
          'alone, fresh key: latency, to the better peer',
          ratio(latency('fresh: idempotencyKey'), better('fresh', latency)),
          'at most 1',
        ],
        [
          'alone, replay: latency, to the better peer',
          ratio(latency('replayed: idempotencyKey'), better('replayed', latency)),
          'at most 1',
        ],
        [
          'alone, form: latency, to the textbook token',
          ratio(latency('form: formToken'), latency('form: textbook')),
          'at most 1',
        ],
        [
          'alone, whole stack: latency, to the textbook token',
          ratio(latency(stack), latency(stock)),
          'at most 1',
        ],
        [
          'memory per key, to node-idempotency',
          ratio(column('fresh: idempotencyKey', 'bytes'), column('fresh: node-idempotency', 'bytes')),
          'at most 0.67',
        ],
      ],
    ),
  );
  const bars = (job, sides) =>
    sides.map((side, i) => ({ label: side, value: median(added(`${job}: ${side}`)), ours: i === 0 }));
  const groups = {
    'JSON POST with a fresh key': bars('fresh', API.slice(1)),
    'Form rendered and submitted': bars('form', FORMS.slice(1, 4)),
  };
  if (flags.chart)
    writeFileSync(
      flags.chart,
      chart('CPU added to each submission, app plus Redis (less is better)', groups),
    );
}

async function main() {
  pinSelf();
  const redis = await startRedis([], OTHER_CORE);
  try {
    const version = /redis_version:(\S+)/.exec(await redis.admin.info())[1];
    console.log(`Node ${process.version}, Redis ${version}, ${cpus()[0].model}, ${flags.rounds} rounds\n`);
    const sides = [...API, ...FORMS].filter((side) => new RegExp(flags.only ?? '').test(side));
    for (let round = 0; round < flags.rounds; round++) {
      for (const side of round % 2 ? sides.toReversed() : sides) await runSide(redis, side);
    }
    report();
  } finally {
    await redis.stop();
  }
}

void main();
