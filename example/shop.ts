import { randomUUID } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { bodyParser } from '@koa/bodyparser';
import Koa, { type Context } from 'koa';
import Router from 'koa-router';
import session from 'koa-session';
import { formToken, idempotencyKey, requestLock, type MemoryStore, type RedisStore } from 'koa-subtoken';
import { PRODUCTS, readOrder } from './catalogue';
import type { Db, Order } from './db';
import { raceRoutes } from './race';
import { render } from './render';

export type Store = MemoryStore | RedisStore;

interface Parts {
  store: Store;
  db: Db;
  onOrder?: (buyer: string, order: Order) => void;
}

const SAMPLE_ORDER = { product: 'mug', quantity: '1', address: '12 Harbour Road\nPortsmouth' };
const TOO_DEAR = { quantity: 'You do not have enough points for this.' };

/** The shop has no accounts: a visitor is a buyer for as long as their session lasts. */
const buyerOf = (ctx: Context): string => (ctx.session.buyer ??= randomUUID());

/** Nor has the API: any bearer token names a buyer. */
const apiBuyerOf = (ctx: Context): string =>
  `api:${/^Bearer +(\S+)$/i.exec(ctx.get('Authorization'))?.[1] ?? ctx.throw(401, 'Send "Authorization: Bearer <any name>".')}`;

export function createShop({ store, db, onOrder }: Parts): Koa {
  const app = new Koa({ keys: [db.secret] });
  const router = new Router<Koa.DefaultState, Context>();
  const form = formToken({ store });

  function placeOrder(ctx: Context, buyer: string) {
    const { order, errors } = readOrder(ctx.request.body);
    const placed = order && db.placeOrder(ctx.state.submission.id, buyer, order);
    if (placed) onOrder?.(buyer, placed);
    return { order: placed, errors: errors ?? TOO_DEAR };
  }

  function show(ctx: Context, view: string, data: object) {
    const buyer = buyerOf(ctx);
    render(ctx, view, { products: PRODUCTS, balance: db.balance(buyer), orders: db.orders(buyer), ...data });
  }

  router.get(['/', '/order'], form, (ctx) => show(ctx, 'order-form', { input: SAMPLE_ORDER }));

  router.post('/order', form, (ctx) => {
    const { order, errors } = placeOrder(ctx, buyerOf(ctx));
    if (!order) {
      ctx.status = 422; // A 4xx says that nothing was done, so the corrected form goes through.
      return show(ctx, 'order-form', { input: ctx.request.body, errors });
    }
    ctx.status = 303;
    ctx.redirect(`/orders/${order.id}`);
  });

  router.get('/orders/:id', (ctx) => {
    show(ctx, 'order', { order: db.order(buyerOf(ctx), Number(ctx.params.id) || 0) ?? ctx.throw(404) });
  });

  router.post('/api/orders', idempotencyKey({ store, user: apiBuyerOf }), (ctx) => {
    const { order, errors } = placeOrder(ctx, apiBuyerOf(ctx));
    ctx.status = order ? 201 : 422;
    ctx.body = order ?? { errors };
  });

  router.get('/comments', (ctx) => show(ctx, 'comments', { comments: db.comments() }));

  // With a wait, the second click of a double click is shown where the first one led.
  const user = (ctx: Context): string => ctx.session.buyer ?? ctx.throw(403, 'Open the comments page first.');
  router.post('/comments', requestLock({ store, user, secret: db.secret, waitMs: 5000 }), (ctx) => {
    const { text } = ctx.request.body as { text?: unknown };
    if (typeof text !== 'string' || !text.trim() || text.length > 2000) {
      ctx.status = 422;
      return show(ctx, 'comments', { comments: db.comments(), text, error: 'Write 1 to 2,000 characters.' });
    }
    db.addComment(text.trim());
    ctx.status = 303;
    ctx.redirect('/comments');
  });

  const assets = {
    'shop.css': `${__dirname}/public/shop.css`,
    'subtoken.js': require.resolve('koa-subtoken/browser'),
  };
  for (const [name, file] of Object.entries(assets)) {
    const content = readFileSync(file);
    router.get(`/${name}`, (ctx) => Object.assign(ctx, { type: name, body: content }));
  }

  return app
    .use(session({ store: store.sessions, sameSite: 'lax' }, app))
    .use(bodyParser())
    .use(router.routes())
    .use(raceRoutes(store, db.secret));
}
