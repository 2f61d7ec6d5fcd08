import { digest } from '../core/digest';
import { mastersOf, redisError, timeoutError, type Connection } from './redis-client';
import { MAX_CALL_BYTES, SCRIPT } from './redis-script';
import type { Written } from './store';

/** Redis serves nobody else during a script. This many steps take it about half a millisecond. */
const MAX_CALL_STEPS = 128;

/** Named after the script, so that two versions of this library can share a client. */
const COMMAND = `subtoken_${digest(SCRIPT)}`;

interface Step {
  letter: string;
  keys: string[];
  args: string[];
  resolve: (reply: Written) => void;
  reject: (error: Error) => void;
}

type Reply = 0 | 1 | string | [value: string, ttlMs: number];
type Commands = Record<string, (keysAndArgs: (string | number)[]) => Promise<Reply[]>>;

/** Sends the steps of one event-loop turn together. Socket writes and per-command work are most of what Redis costs. */
export class Batcher {
  readonly #redis: Connection;
  readonly #timeoutMs: number;
  #onFirstReply: (() => void) | undefined;
  #queue: Step[] = [];

  constructor(redis: Connection, timeoutMs: number, onFirstReply: () => void) {
    this.#redis = redis;
    this.#onFirstReply = onFirstReply;
    this.#timeoutMs = timeoutMs;
    // A Cluster's auto-pipelining finds the slot only of a command with a fixed number of keys.
    if (!redis.isCluster) redis.defineCommand(COMMAND, { lua: SCRIPT });
    else
      for (const numberOfKeys of [1, 2])
        redis.defineCommand(COMMAND + numberOfKeys, { lua: SCRIPT, numberOfKeys });
  }

  run(letter: string, keys: string[], args: string[]): Promise<Written> {
    return new Promise((resolve, reject) => {
      if (this.#queue.push({ letter, keys, args, resolve, reject }) === 1) setImmediate(this.#flush);
    });
  }

  readonly #flush = (): void => {
    const steps = this.#queue;
    this.#queue = [];
    let calls = 0;
    const timer = setTimeout(() => {
      // A process that was busy has replies waiting on its socket. They get this turn to be read.
      setImmediate(() => fail(steps, timeoutError(this.#timeoutMs)));
    }, this.#timeoutMs).unref();

    const send = (rest: Step[]): void => {
      for (const batch of this.#split(rest)) {
        calls++;
        this.#call(batch).then(
          (replies) => {
            this.#onFirstReply?.();
            this.#onFirstReply = undefined;
            replies.forEach((reply, i) => answer(batch[i]!, reply));
            if (replies.length < batch.length) send(batch.slice(replies.length));
            if (--calls === 0) clearTimeout(timer);
          },
          (error: unknown) => {
            fail(batch, redisError(error));
            if (--calls === 0) clearTimeout(timer);
          },
        );
      }
    };

    // A Cluster takes a call for each step, but each node's calls can still leave in one write.
    const sockets = this.#redis.isCluster ? mastersOf(this.#redis).map((node) => node.stream) : [];
    for (const socket of sockets) socket?.cork();
    send(steps);
    for (const socket of sockets) socket?.uncork();
  };

  #split(steps: Step[]): Step[][] {
    // A script's keys must share a hash slot.
    const maxSteps = this.#redis.isCluster ? 1 : MAX_CALL_STEPS;
    const batches: Step[][] = [];
    let batch: Step[] = [];
    let bytes = Infinity;
    for (const step of steps) {
      if (batch.length === maxSteps || bytes > MAX_CALL_BYTES) {
        batches.push((batch = []));
        bytes = 0;
      }
      batch.push(step);
      bytes += step.args[0]?.length ?? 0;
    }
    return batches;
  }

  #call(batch: Step[]): Promise<Reply[]> {
    const list: (string | number)[] = [];
    let letters = '';
    for (const step of batch) {
      letters += step.letter;
      for (const key of step.keys) list.push(key);
    }
    const keyCount = list.length;
    list.push(letters);
    for (const step of batch) for (const arg of step.args) list.push(arg);

    const commands = this.#redis as unknown as Commands;
    if (this.#redis.isCluster) return commands[COMMAND + keyCount]!(list);
    list.unshift(keyCount);
    return commands[COMMAND]!(list);
  }
}

function answer({ resolve, reject }: Step, reply: Reply): void {
  // Under ioredis's stringNumbers option, integers arrive as text.
  if (typeof reply === 'object') resolve({ value: reply[0], ttlMs: Number(reply[1]) });
  else if (reply === 1 || reply === '1') resolve(true);
  else if (reply === 0 || reply === '0') resolve(undefined);
  else reject(redisError(reply));
}

function fail(steps: Step[], error: Error): void {
  for (const step of steps) step.reject(error);
}
