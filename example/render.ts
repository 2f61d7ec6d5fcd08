import { join } from 'node:path';
import type { Context } from 'koa';
import nunjucks from 'nunjucks';

const views = new nunjucks.Environment(new nunjucks.FileSystemLoader(join(__dirname, '../views')), {
  autoescape: true,
  tags: { variableStart: '<<', variableEnd: '>>' },
});
views.addFilter('points', (points: number) => points.toLocaleString('en'));

export function render(ctx: Context, view: string, data: object = {}): void {
  ctx.body = views.render(`${view}.njk`, { ...ctx.state, path: ctx.path, ...data });
  ctx.type = 'html';
}
