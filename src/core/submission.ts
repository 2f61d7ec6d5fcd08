import { nanoid } from 'nanoid';
import type { Attempt } from './attempt';

/** What guarded work knows of its submission. */
export interface Submission {
  /** The same for every attempt at this submission and for no other. URL-safe, made for a unique index. */
  readonly id: string;
  /** 1, then 2 and up after an attempt whose outcome is unknown. */
  readonly attempt: number;
  /** Aborted if the lease is lost. */
  readonly signal: AbortSignal;
  /** Nothing happened: a repeat runs, however this attempt ends. */
  readonly release: () => void;
  /** It happened: a repeat never runs, however this attempt ends. Await it to cover a crash too; it never rejects. */
  readonly commit: () => Promise<void>;
}

/** One submission as its work sees it. `outer` is its view under the guards further out, if any. */
export class GuardedSubmission implements Submission {
  readonly id: string;
  readonly attempt: number;
  readonly #own: Attempt | undefined;
  readonly #outer: GuardedSubmission | undefined;
  #signal: AbortSignal | undefined;

  constructor(own?: Attempt, outer?: GuardedSubmission) {
    // An id that a guard derives outlasts one that a request lock makes up.
    const inherits = outer && !own?.claim.id;
    this.id = inherits ? outer.id : (own?.id ?? nanoid());
    this.attempt = inherits ? outer.attempt : (own?.number ?? 1);
    this.#own = own;
    this.#outer = outer;
  }

  get signal(): AbortSignal {
    return (this.#signal ??= AbortSignal.any(this.#attempts().map((attempt) => attempt.signal)));
  }

  // Getters, so that these can be destructured and yet cost nothing until they are used.
  get release(): () => void {
    return () => this.#attempts().forEach((attempt) => (attempt.released = true));
  }

  get commit(): () => Promise<void> {
    return async () => {
      await Promise.all(this.#attempts().map((attempt) => attempt.commit()));
    };
  }

  #attempts(): Attempt[] {
    return [...(this.#outer ? this.#outer.#attempts() : []), ...(this.#own ? [this.#own] : [])];
  }
}
