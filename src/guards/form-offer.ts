import type { Context } from 'koa';
import { tryClaim } from '../core/claim';
import { SubmissionError } from '../core/error';
import { isObject } from '../core/options';
import { toError, type RequestClaim } from '../http/guard';
import { inputOf, type Field } from '../http/input';
import type { Settings } from '../http/options';
import type { Offer } from '../http/page';
import { withFingerprint } from '../http/payload';
import { Tokens } from '../http/tokens';
import { parsed } from '../http/uploads';

/** Sent by the "check again" button, with the fingerprint of the content that it asks about. Such a request never runs. */
export const CHECK_FIELD = 'subTokenCheck';

export function fieldOf(ctx: Context, name: string): unknown {
  const { body } = parsed(ctx);
  return isObject(body) ? body[name] : undefined;
}

/** Decides what the button on a form's rejection page sends. */
export async function formOffer(
  ctx: Context,
  settings: Settings,
  field: string,
  error: SubmissionError,
  claim: RequestClaim | undefined,
): Promise<Offer> {
  const tokens = Tokens.of(ctx)!;
  const sentToken = String([fieldOf(ctx, field)].flat().find((value) => typeof value === 'string') ?? '');
  const check = fieldOf(ctx, CHECK_FIELD);
  const input = inputOf(ctx, [field, CHECK_FIELD]);
  // A check comes bare when the page before it could not keep the input.
  const fields = typeof check === 'string' && input.fields?.length === 0 ? undefined : input.fields;

  const send = (token: string): Offer => ({
    error,
    drafts: input.drafts,
    fields: fields && [[field, token], ...fields],
  });
  const checkOn = (token: string, fingerprint: string, running: SubmissionError): Offer => ({
    error: running,
    fields: [[field, token], [CHECK_FIELD, fingerprint], ...(fields ?? [])] satisfies Field[],
  });

  if (error.code === 'duplicate') return { error };
  if (error.code === 'in_progress') return checkOn(sentToken, claim!.fingerprint, error);
  if (error.code === 'store_unavailable') {
    // The last thing known of a submission that is being checked on is that it was running.
    return typeof check === 'string'
      ? checkOn(sentToken, check, new SubmissionError('in_progress'))
      : send(sentToken);
  }
  const mayResend =
    error.code === 'payload_changed' || error.code === 'token_missing' || error.code === 'token_invalid';
  if (!mayResend || error.spent || !fields) return { error, drafts: input.drafts };
  if (!claim) return send(tokens.issue());

  // Reload and Back bring a buyer to this page again, perhaps after they used its button. So the same token
  // and content always get the same successor, and if that was sent, its outcome is the one to tell.
  const successor = tokens.derive(claim.fingerprint);
  const fingerprint = await withFingerprint(ctx, settings, successor, String);
  const { refusal } = await tryClaim(tokens.claim(successor, fingerprint, true));
  switch (refusal!.code) {
    case 'in_progress':
      return checkOn(successor, fingerprint, toError(refusal!));
    case 'duplicate':
      return { error: toError(refusal!) };
    case 'outcome_unknown':
      return { error: toError(refusal!), drafts: input.drafts };
    default:
      return send(tokens.issue(refusal!.code === 'payload_changed' ? undefined : successor));
  }
}
