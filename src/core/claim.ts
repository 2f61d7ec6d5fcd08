import { Attempt } from './attempt';
import type { SubmissionErrorCode } from './error';
import type { Claim } from './policy';
import { parseRecord, type SubmissionRecord } from './record';

/** Why a claim does not run. */
export interface Refusal {
  code: SubmissionErrorCode;
  /** What the first attempt left for repeats. */
  result?: string;
  spent?: boolean;
  /** The first attempt replaced the session, and this caller does not have the new one. */
  signedOut?: boolean;
}

/** The answer to a claim. `attempt` and `storeError` come together when the policy is to proceed. */
export interface Verdict {
  attempt?: Attempt;
  refusal?: Refusal;
  storeError?: unknown;
  /** The record that the refusal rests on. */
  record?: SubmissionRecord;
  /** Time spent behind a running attempt. */
  waitMs?: number;
}

export const IN_PROGRESS: Refusal = { code: 'in_progress' };
const NO_SUCH_FORM: Refusal = { code: 'token_invalid' };

/** The outcome table: what a record means for a claim. `undefined` means that the claim may take it over. */
export function judge(claim: Claim, record: SubmissionRecord): Refusal | undefined {
  const untried = record.state === 'idle' && record.attempts === 0;
  const own = claim.session === undefined || record.sessions.includes(claim.session);
  const mayRun = own && !claim.checkOnly;
  if (untried) return mayRun ? undefined : NO_SUCH_FORM;
  if (!own && !(claim.formerSession && record.sessions.includes(claim.formerSession))) {
    return { code: 'token_invalid', spent: true };
  }
  if (record.state === 'running') return IN_PROGRESS;

  const unchanged = record.fingerprint === claim.fingerprint;
  if (record.state === 'done') {
    const signedOut = !record.sessions.endsWith(claim.session ?? '');
    return { code: unchanged ? 'duplicate' : 'payload_changed', result: record.result, signedOut };
  }
  // A retry with other content would find the first attempt's row and report success for content never stored.
  return mayRun && unchanged && claim.policy.retryFailed ? undefined : { code: 'outcome_unknown' };
}

/** Tries once, without waiting, from the record last seen. `waited` says that it was seen running. Never rejects. */
export async function tryClaim(claim: Claim, record?: SubmissionRecord, waited = false): Promise<Verdict> {
  const { key, policy } = claim;
  let attempt: Attempt | undefined;
  try {
    if (claim.checkOnly || (waited && policy.silentSuccess)) {
      const entry = await policy.store.get(key);
      if (!entry) return { refusal: claim.checkOnly ? NO_SUCH_FORM : { code: 'duplicate', result: '' } };
      record = parseRecord(entry);
      const refusal = judge(claim, record);
      if (refusal) return { refusal, record };
    }
    for (;;) {
      attempt = new Attempt(claim, record);
      const { value } = attempt;
      const found = await attempt.take(value);
      // After a lost reply the client sends the claim again, and it meets itself.
      if (found === true || found?.value === value) {
        if (policy.store.confirm) await policy.store.confirm(key, value);
        attempt.hold();
        return { attempt };
      }
      if (!found && !record) return { refusal: NO_SUCH_FORM };
      if (!found && waited) return await tryClaim(claim, undefined, waited);
      record = found && parseRecord(found);
      const refusal = record && judge(claim, record);
      if (refusal) return { refusal, record };
    }
  } catch (storeError) {
    return afterStoreError(claim, storeError, attempt);
  }
}

export function afterStoreError(claim: Claim, storeError: unknown, attempt?: Attempt): Verdict {
  if (claim.policy.proceed) return { attempt: attempt ?? new Attempt(claim), storeError };
  void attempt?.withdraw();
  return { refusal: { code: 'store_unavailable' }, storeError };
}
