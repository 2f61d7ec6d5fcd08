import type { OutgoingHttpHeaders } from 'node:http';
import type { Context, Next } from 'koa';
import type { Attempt, Outcome, Result } from '../core/attempt';
import type { Refusal } from '../core/claim';
import { publish } from '../core/decision';
import { SubmissionError } from '../core/error';
import { runOnce, type Work } from '../core/lifecycle';
import type { Claim } from '../core/policy';
import { GuardedSubmission } from '../core/submission';
import type { Settings } from './options';
import type { Offer } from './page';
import { plainOffer, reject } from './rejection';
import { reporter } from './report';
import { outcomeOf, redirectOf, replayResponse, saveResponse } from './response';
import { seal, unseal } from './seal';
import { leaveSessionAlone, saveSessionFirst } from './session';
import { discardUploads } from './uploads';

/** A claim, with what a guard may add for HTTP. */
export interface RequestClaim extends Claim {
  /** When a success stops counting, by `performance.now()`, if not `ttlMs` after it. */
  until?: number;
  /** Encrypts the saved response. */
  secret?: string;
  /** The session after the handler, in case that replaced it. */
  sessionNow?: () => string | undefined;
}

/** All that sets one guard apart from the others. */
export interface Guard {
  settings: Settings;
  /** Names the submission, or throws a `SubmissionError`. `undefined` lets the request through. */
  name(ctx: Context): RequestClaim | undefined | Promise<RequestClaim | undefined>;
  offer?(ctx: Context, error: SubmissionError, claim: RequestClaim | undefined): Offer | Promise<Offer>;
}

export const isSafe = ({ method }: Context): boolean =>
  method === 'GET' || method === 'HEAD' || method === 'OPTIONS';

const PASSAGES = Symbol('koa-subtoken passages');

/** The guards that a request has met so far, outermost first. */
export const passagesOf = (ctx: Context): Passage[] => (ctx[PASSAGES] ??= []) as Passage[];

/** Runs `next` at most once for each submission that `guard` names. */
export function protect(ctx: Context, next: Next, guard: Guard): Promise<unknown> {
  if (isSafe(ctx)) return next();
  const passages = passagesOf(ctx);
  if (passages.some((passage) => passage.guard === guard)) return next();
  return new Passage(ctx, next, guard, passages).enter();
}

/** One request's way through one guard. The result that it keeps is "<redirect>\n<saved response>". */
class Passage implements Work {
  claim: RequestClaim | undefined;
  rejection: SubmissionError | undefined;
  replayed = false;
  #attempt: Attempt | undefined;
  #upstream: OutgoingHttpHeaders = {};

  constructor(
    private readonly ctx: Context,
    private readonly next: Next,
    readonly guard: Guard,
    private readonly passages: Passage[],
  ) {
    passages.push(this);
  }

  async enter(): Promise<unknown> {
    const { ctx, guard } = this;
    let claim;
    try {
      claim = guard.name(ctx);
      if (claim instanceof Promise) claim = await claim;
    } catch (error) {
      if (!(error instanceof SubmissionError)) throw error;
      if (error.code === 'store_unavailable') this.report(error.cause);
      publish(guard.settings, error.code);
      return this.#turnAway(error);
    }
    // A second guard that names the same submission would only wait for this very request.
    if (!claim || this.#isHeld(claim)) return this.run();

    this.claim = claim;
    if (guard.settings.waitMs > 0) claim.gone = () => !ctx.writable;
    const refusal = await runOnce(claim, this);
    if (refusal || this.replayed) await this.#turnAway(refusal && toError(refusal), refusal?.signedOut);
    return undefined;
  }

  run(attempt?: Attempt): Promise<unknown> {
    this.#attempt = attempt;
    const attempts: Attempt[] = [];
    for (const passage of this.passages) if (passage.#attempt) attempts.push(passage.#attempt);
    (this.ctx.state as { submission: unknown }).submission = new GuardedSubmission(attempts);
    if (this.guard.settings.replay) this.#upstream = this.ctx.res.getHeaders();
    return this.next();
  }

  outcome(thrown?: { error: unknown }): Outcome {
    // If a guard further in rejected the request, nothing ran, whatever status that guard chose.
    return this.passages.at(-1)!.rejection ? 'released' : outcomeOf(this.ctx, thrown);
  }

  result(threw: boolean): Result | Promise<Result> {
    const { ctx } = this;
    const { settings } = this.guard;
    const { until, secret, session, sessionNow } = this.claim!;
    let saved = settings.replay && !threw ? saveResponse(ctx, this.#upstream, settings.maxResponseBytes) : '';
    if (saved && secret) saved = seal(saved, secret);
    const nextSession = sessionNow?.();
    const result = {
      value: threw ? '' : `${redirectOf(ctx)}\n${saved}`,
      ttlMs: until === undefined ? settings.ttlMs : Math.max(0, Math.ceil(until - performance.now())),
      nextSession: nextSession === session ? undefined : nextSession,
    };
    return saveSessionFirst(ctx, settings.store.timeoutMs)?.then(() => result) ?? result;
  }

  replay(result: string): boolean {
    const saved = result.slice(result.indexOf('\n') + 1);
    if (!saved || !this.guard.settings.replay) return false;
    const { secret } = this.claim!;
    replayResponse(this.ctx, secret ? unseal(saved, secret) : saved);
    return (this.replayed = true);
  }

  report(error: unknown): void {
    reporter(this.ctx)(error);
  }

  #isHeld({ key, policy }: Claim): boolean {
    return this.passages.some(({ claim }) => claim?.key === key && claim.policy.store === policy.store);
  }

  /** Ends a request whose handler does not run: a rejection, or with no error a replay. */
  async #turnAway(error: SubmissionError | undefined, signedOut = false): Promise<void> {
    const { ctx, guard, claim } = this;
    this.rejection = error;
    leaveSessionAlone(ctx);
    try {
      if (!error) return;
      const offer = () => guard.offer?.(ctx, error, claim) ?? plainOffer(ctx, error);
      await reject(ctx, guard.settings, error, offer, signedOut);
    } finally {
      await discardUploads(ctx, reporter(ctx));
    }
  }
}

export function toError({ code, result = '', spent }: Refusal): SubmissionError {
  return new SubmissionError(code, { location: result.split('\n', 1)[0] || undefined, spent });
}
