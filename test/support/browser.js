const { readFileSync } = require('node:fs');
const { join } = require('node:path');
const { bodyParser } = require('@koa/bodyparser');
const multer = require('@koa/multer');
const { MemoryStore } = require('koa-subtoken');
const { chromium } = require('playwright-core');
const { formSite, redirect } = require('./apps');
const { findProgram, ROOT, until } = require('./processes');

const SCRIPTS = {
  subtoken: 'dist/browser/index.js',
  htmx2: 'node_modules/htmx2/dist/htmx.js',
  htmx4: 'node_modules/htmx.org/dist/htmx.js',
  turbo: 'node_modules/@hotwired/turbo/dist/turbo.es2017-umd.js',
};

/** Chromium for the enclosing suite, with its back/forward cache on. Gives a function that opens a page. */
exports.useChromium = function useChromium() {
  let browser;
  beforeAll(async () => {
    browser = await chromium.launch({
      executablePath: findProgram('chromium'),
      ignoreDefaultArgs: ['--disable-back-forward-cache'],
    });
  }, 60_000);
  afterEach(() => Promise.all(browser.contexts().map((context) => context.close())));
  afterAll(() => browser.close());
  return async (url, options) => {
    const page = await (await browser.newContext(options)).newPage();
    page.setDefaultTimeout(10_000);
    await page.goto(url);
    return page;
  };
};

/** The hidden field as the README has it. */
exports.field = (token) => `<input type="hidden" name="subToken" value="${token}" autocomplete="off">`;

/** A site whose GET / shows `body(ctx)` with these scripts, and that notes each POST. */
exports.pageSite = async function pageSite(body, scripts = [], options = {}) {
  const store = new MemoryStore();
  const posts = [];
  const parseFiles = multer().any();
  const note = (ctx, next) => (ctx.method === 'POST' && posts.push(ctx), next());
  const site = await formSite({
    store,
    before: [note, parseFiles],
    parser: bodyParser(),
    act: redirect,
    ...options,
  });
  const html = (text) =>
    `<!doctype html><html lang="en"><head><meta charset="utf-8"><title>Test</title><link rel="icon" href="data:,">
    ${scripts.map((name) => `<script src="/scripts/${name}"></script>`).join('')}</head><body>${text}</body></html>`;
  site.router.get('/', site.form, (ctx) => (ctx.body = html(body(ctx))));
  site.router.get(
    '/orders/:id',
    (ctx) => (ctx.body = html(`<h1>Order ${ctx.params.id}${ctx.session.user ? ' for ann' : ''}</h1>`)),
  );
  site.router.get('/scripts/:name', (ctx) =>
    Object.assign(ctx, { type: 'js', body: readFileSync(join(ROOT, SCRIPTS[ctx.params.name])) }),
  );
  return Object.assign(site, { store, posts, bodies: () => posts.map(({ request }) => request.body) });
};

// Playwright's own waits lose track of a page that has been in the back/forward cache, or is mid-navigation.
// These speak to the page directly.
const sessions = new WeakMap();

async function command(page, method, parameters) {
  if (!sessions.has(page)) sessions.set(page, await page.context().newCDPSession(page));
  return sessions.get(page).send(method, parameters);
}

const read = async (page, expression) =>
  (await command(page, 'Runtime.evaluate', { expression, returnByValue: true })).result.value;

exports.command = command;
exports.read = read;

exports.shows = (page, text) =>
  until(async () =>
    (await read(page, 'document.readyState === "complete" && document.body.innerText')).includes(text),
  );

/** Finds an element, and gives a function that clicks it as a mouse does. */
exports.aim = async function aim(page, selector) {
  const { x, y } = await read(
    page,
    `(({ x, y }) => ({ x: x + 5, y: y + 5 }))(document.querySelector(${JSON.stringify(selector)}).getBoundingClientRect())`,
  );
  return async (clickCount = 1) => {
    for (const type of ['mousePressed', 'mouseReleased'])
      await command(page, 'Input.dispatchMouseEvent', { type, x, y, button: 'left', clickCount });
  };
};

exports.click = async (page, selector) => (await exports.aim(page, selector))();

exports.back = async function back(page, text) {
  const { entries, currentIndex } = await command(page, 'Page.getNavigationHistory');
  await command(page, 'Page.navigateToHistoryEntry', { entryId: entries[currentIndex - 1].id });
  await exports.shows(page, text);
};
