import { channel } from 'node:diagnostics_channel';
import type { Outcome } from './attempt';
import type { SubmissionErrorCode } from './error';
import type { Policy } from './policy';

/** Published on the diagnostics channel `koa-subtoken:decision`, once for each submission that a guard meets. */
export interface Decision {
  guard: Policy['guard'];
  /** How the work ended, or why it did not run. `unguarded` is work that ran although the store failed. */
  outcome: Outcome | 'unguarded' | 'replayed' | SubmissionErrorCode;
  /** Time spent behind a running attempt. */
  waitMs: number;
  /** Time spent claiming and settling. */
  storeMs: number;
}

const decisions = channel('koa-subtoken:decision');

export function publish({ guard }: Policy, outcome: Decision['outcome'], waitMs = 0, storeMs = 0): void {
  if (decisions.hasSubscribers) decisions.publish({ guard, outcome, waitMs, storeMs } satisfies Decision);
}
