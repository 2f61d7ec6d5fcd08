import { randomBytes } from 'node:crypto';
import { mkdirSync } from 'node:fs';
import { dirname } from 'node:path';
import Database from 'libsql';

export interface NewOrder {
  product: string;
  quantity: number;
  address: string;
  points: number;
}

export interface Order extends NewOrder {
  id: number;
}

const WELCOME_POINTS = 50_000;

const SCHEMA = `
  CREATE TABLE IF NOT EXISTS orders (
    id INTEGER PRIMARY KEY, submission_id TEXT NOT NULL, buyer TEXT NOT NULL,
    product TEXT NOT NULL, quantity INTEGER NOT NULL, address TEXT NOT NULL, points INTEGER NOT NULL
  );
  -- The last line of defence: it holds even if the handler does run twice.
  CREATE UNIQUE INDEX IF NOT EXISTS orders_once ON orders (submission_id);
  CREATE INDEX IF NOT EXISTS orders_by_buyer ON orders (buyer);
  CREATE TABLE IF NOT EXISTS awards (submission_id TEXT PRIMARY KEY, buyer TEXT NOT NULL, points INTEGER NOT NULL);
  CREATE INDEX IF NOT EXISTS awards_by_buyer ON awards (buyer);
  CREATE TABLE IF NOT EXISTS comments (id INTEGER PRIMARY KEY, text TEXT NOT NULL);
  CREATE TABLE IF NOT EXISTS settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);
`;

export type Db = ReturnType<typeof openDb>;

/** One SQLite file, which several copies of the shop can share. */
export function openDb(file: string) {
  mkdirSync(dirname(file), { recursive: true });
  const db = new Database(file);
  db.exec('PRAGMA busy_timeout = 5000');
  db.exec(SCHEMA);
  const all = <Row>(sql: string, ...values: unknown[]) => db.prepare(sql).all(values) as Row[];
  const run = (sql: string, ...values: unknown[]) => void db.prepare(sql).run(values);

  run(`INSERT OR IGNORE INTO settings VALUES ('secret', ?)`, randomBytes(32).toString('hex'));
  const ORDERS = 'SELECT id, product, quantity, address, points FROM orders';

  function balance(buyer: string): number {
    const [row] = all<{ change: number }>(
      'SELECT (SELECT total(points) FROM awards WHERE buyer = ?) - (SELECT total(points) FROM orders WHERE buyer = ?) AS change',
      buyer,
      buyer,
    );
    return WELCOME_POINTS + row!.change;
  }

  /** The submission's order, whether this call made it or an earlier one did. `undefined` if it costs too much. */
  function placeOrder(submissionId: string, buyer: string, { product, quantity, address, points }: NewOrder) {
    if (points <= balance(buyer)) {
      run(
        `INSERT INTO orders (submission_id, buyer, product, quantity, address, points) VALUES (?, ?, ?, ?, ?, ?)
         ON CONFLICT (submission_id) DO NOTHING`,
        submissionId,
        buyer,
        product,
        quantity,
        address,
        points,
      );
    }
    return all<Order>(`${ORDERS} WHERE submission_id = ?`, submissionId)[0];
  }

  return {
    /** Made on first start, so that every copy signs cookies alike. */
    secret: all<{ value: string }>(`SELECT value FROM settings WHERE name = 'secret'`)[0]!.value,
    balance,
    placeOrder: (...args: Parameters<typeof placeOrder>) => db.transaction(placeOrder).immediate(...args),
    orders: (buyer: string) => all<Order>(`${ORDERS} WHERE buyer = ? ORDER BY id DESC LIMIT 20`, buyer),
    order: (buyer: string, id: number) => all<Order>(`${ORDERS} WHERE buyer = ? AND id = ?`, buyer, id)[0],
    award: (submissionId: string, buyer: string, points: number) =>
      run('INSERT INTO awards VALUES (?, ?, ?) ON CONFLICT DO NOTHING', submissionId, buyer, points),
    addComment: (text: string) => run('INSERT INTO comments (text) VALUES (?)', text),
    comments: () => all<{ text: string }>('SELECT text FROM comments ORDER BY id DESC LIMIT 20'),
    close: () => void db.close(),
  };
}
