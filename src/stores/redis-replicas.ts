import keySlot from 'cluster-key-slot';
import { redisError, timeoutError, type Connection } from './redis-client';

/** WAIT covers only its own connection's writes, so the claim is written again there, if that master has it. */
const TOUCH = `return redis.call('GET', KEYS[1]) == ARGV[1] and redis.call('SET', KEYS[1], ARGV[1], 'KEEPTTL')`;

const IDLE_MS = 5000;

interface Request {
  key: string;
  value: string;
  resolve: () => void;
  reject: (error: Error) => void;
}

/** Confirms claims on the replicas of the master that holds them. */
export function replicaConfirmer(redis: Connection, minReplicas: number, timeoutMs: number) {
  const prefix = redis.options.keyPrefix ?? '';
  const lanes = new WeakMap<Connection, Lane>();

  return async function confirm(key: string, value: string): Promise<void> {
    const master = redis.isCluster ? masterOf(redis, prefix + key) : redis;
    if (!lanes.has(master)) lanes.set(master, new Lane(master, prefix, minReplicas, timeoutMs));
    await lanes.get(master)!.confirm(key, value);
  };
}

function masterOf(cluster: Connection, key: string): Connection {
  const address = cluster.slots[keySlot(key)]?.[0];
  const master = cluster.nodes('master').find(({ options }) => `${options.host}:${options.port}` === address);
  if (!master) throw redisError('no master is known for this hash slot');
  return master;
}

/**
 * WAIT blocks its connection, so each master gets a second one. It opens on demand and closes when idle or
 * when the app's own does. The claims that arrive during one WAIT share the next.
 */
class Lane {
  #connection: Connection | undefined;
  #idle: NodeJS.Timeout | undefined;
  #busy = false;
  readonly #requests = new Set<Request>();

  constructor(
    private readonly master: Connection,
    private readonly keyPrefix: string,
    private readonly minReplicas: number,
    private readonly timeoutMs: number,
  ) {
    master.on('close', () => this.#close());
  }

  async confirm(key: string, value: string): Promise<void> {
    let timer: NodeJS.Timeout | undefined;
    await new Promise<void>((resolve, reject) => {
      const request = { key, value, resolve, reject };
      this.#requests.add(request);
      timer = setTimeout(() => {
        this.#requests.delete(request);
        reject(timeoutError(this.timeoutMs));
      }, this.timeoutMs);
      if (!this.#busy) void this.#drain();
    }).finally(() => clearTimeout(timer));
  }

  async #drain(): Promise<void> {
    this.#busy = true;
    clearTimeout(this.#idle);
    while (this.#requests.size > 0) {
      const batch = [...this.#requests];
      this.#requests.clear();
      try {
        await this.#wait(batch);
      } catch (error) {
        this.#close();
        for (const request of batch) request.reject(redisError(error));
      }
    }
    this.#busy = false;
    this.#idle = setTimeout(() => this.#close(), IDLE_MS).unref();
  }

  async #wait(batch: Request[]): Promise<void> {
    const touches = batch.map(({ key, value }) => ['eval', TOUCH, 1, key, value]);
    // Ends just before the callers' timers, so that they hear the real cause.
    const wait = ['wait', this.minReplicas, Math.ceil(this.timeoutMs * 0.9)];
    const replies = await this.#open()
      .pipeline([...touches, wait])
      .exec();
    const [error, replicas] = replies.at(-1)!;
    if (error) throw error;
    batch.forEach(({ resolve, reject }, i) => {
      const [failure, touched] = replies[i]!;
      if (!touched) reject(redisError(failure ?? 'the master changed during a claim'));
      else if (Number(replicas) >= this.minReplicas) resolve();
      else reject(redisError(`${Number(replicas)} of ${this.minReplicas} replicas confirmed a claim`));
    });
    if (replies.some(([, reply]) => reply === null)) this.#close();
  }

  #open(): Connection {
    if (this.#connection) return this.#connection;
    // It never reconnects: a WAIT sent again on a new connection would vouch for nothing.
    const connection = this.master.duplicate({
      keyPrefix: this.keyPrefix,
      retryStrategy: null,
      sentinelRetryStrategy: null,
      reconnectOnError: null,
      enableOfflineQueue: true,
      commandTimeout: this.timeoutMs,
    });
    connection.on('error', () => {}); // The pending commands fail too, and they are reported.
    connection.on('end', () => this.#connection === connection && this.#close());
    return (this.#connection = connection);
  }

  #close(): void {
    this.#connection?.disconnect();
    this.#connection = undefined;
  }
}
