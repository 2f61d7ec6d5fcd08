import type { Store } from '../stores/store';
import { afterStoreError, IN_PROGRESS, judge, tryClaim, type Verdict } from './claim';
import type { Claim } from './policy';
import type { SubmissionRecord } from './record';

/** Short enough that nobody notices the wait. Polling needs no second connection, and also sees a lease end. */
const POLL_MS = 10;

interface Waiter {
  claim: Claim;
  resolve: (verdict: Verdict) => void;
  /** When it first found the submission running. */
  since?: number;
}

/** The callers in this process that want one key. They share each look at the store, and run in order of arrival. */
interface Line {
  waiters: Waiter[];
  wake?: () => void;
}

const linesByStore = new WeakMap<Store, Map<string, Line>>();

/** Claims a submission, waiting behind a running attempt for as long as the policy allows. Never rejects. */
export function acquire(claim: Claim): Promise<Verdict> {
  const { store, waitMs } = claim.policy;
  if (waitMs === 0) return tryClaim(claim);

  let lines = linesByStore.get(store);
  if (!lines) linesByStore.set(store, (lines = new Map<string, Line>()));
  return new Promise((resolve) => {
    const line = lines.get(claim.key);
    if (line) line.waiters.push({ claim, resolve });
    else void serve(lines, claim.key, { waiters: [{ claim, resolve }] });
  });
}

/** Tells this process's waiters that an attempt has settled, so that they need not wait for the next poll. */
export function wake({ key, policy }: Claim): void {
  if (policy.waitMs > 0) linesByStore.get(policy.store)?.get(key)?.wake?.();
}

async function serve(lines: Map<string, Line>, key: string, line: Line): Promise<void> {
  lines.set(key, line);
  for (;;) {
    const staying: Waiter[] = [];
    let last: Verdict | undefined;
    let record: SubmissionRecord | undefined;
    // This loop also reaches those who join while it awaits the store.
    for (const waiter of line.waiters) {
      const { claim } = waiter;
      let verdict: Verdict;
      record = last?.record ?? (last?.attempt?.leased ? last.attempt.asRecord() : record);
      const refusal = record && judge(claim, record);
      if (waiter.since !== undefined && claim.gone?.()) verdict = { refusal: IN_PROGRESS };
      else if (refusal) verdict = { refusal };
      else if (last?.storeError) verdict = afterStoreError(claim, last.storeError);
      else verdict = last = await tryClaim(claim, record);
      if (!release(waiter, verdict)) staying.push(waiter);
    }
    line.waiters = staying;
    if (staying.length === 0) return void lines.delete(key);
    await new Promise<void>((resolve) => {
      line.wake = resolve;
      setTimeout(resolve, POLL_MS);
    });
  }
}

/** Hands a waiter its verdict, unless it has reason and time to wait on. */
function release(waiter: Waiter, verdict: Verdict): boolean {
  const { claim, since } = waiter;
  if (since === undefined && verdict.refusal !== IN_PROGRESS) {
    waiter.resolve(verdict);
    return true;
  }
  const now = performance.now();
  const waitMs = now - (waiter.since ??= now);
  if (verdict.storeError) {
    // It was seen running, so neither "not processed" nor running it unguarded would be right.
    void verdict.attempt?.withdraw();
    verdict = { refusal: IN_PROGRESS, storeError: verdict.storeError };
  } else if (verdict.refusal === IN_PROGRESS && waitMs < claim.policy.waitMs && !claim.gone?.()) {
    return false;
  }
  waiter.resolve({ ...verdict, waitMs });
  return true;
}
