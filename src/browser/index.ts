/*
 * An optional comfort for forms with a token. It exports nothing, so that one file serves as a classic script,
 * a module and an import. The server does not rely on it.
 */
export {};

declare global {
  /** `fetch` for a form with a token. Resolves to `undefined` if that form is being sent already. */
  function subTokenFetch(
    form: HTMLFormElement,
    init?: RequestInit,
    submitter?: HTMLElement | null,
  ): Promise<Response | undefined>;
}

type Form = HTMLFormElement;

/** The parts of a response that matter here, whether it came by fetch or XMLHttpRequest. */
type Answer = [status: number, header: (name: string) => string | null, text: () => string | Promise<string>];

const HEADER = 'Sub-Token';
const REJECTED = 'Submission-Rejected';
const TOKEN = 'input[name=subToken],input[data-subtoken]';

/** A download or a 204 ends a navigation without any event, so a form is freed after this long. */
const NAVIGATION_MS = 3000;

/** Busy forms, each with its timer if a navigation is sending it. */
const busy = new Map<Form, number>();

const tokenInput = (form: unknown) =>
  form instanceof HTMLFormElement ? form.querySelector<HTMLInputElement>(TOKEN) : null;

/** The form with a token that an element is, or is a button of. */
function formOf(element: unknown): Form | undefined {
  const form = (element as Element).matches?.('button,[type=submit],[type=image]')
    ? (element as HTMLButtonElement).form
    : element;
  return tokenInput(form) ? (form as Form) : undefined;
}

function mark(form: Form, timer = 0): void {
  busy.set(form, timer);
  // No button is disabled: that would drop its name and value from the submission.
  form.setAttribute('aria-busy', 'true');
}

function free(form: Form): void {
  clearTimeout(busy.get(form));
  busy.delete(form);
  form.removeAttribute('aria-busy');
}

/** Marks a form as being sent by script, and gives its token. */
function begin(form: Form): string {
  const { value } = tokenInput(form)!;
  free(form);
  mark(form);
  form.querySelector('[data-subtoken-notice]')?.remove();
  return value;
}

/** Takes up the next token and frees the form. With no answer, the old token stays, so that a retry is a repeat. */
async function end(form: Form, sent: string, answer?: Answer): Promise<void> {
  try {
    if (!answer) return;
    const [status, header, text] = answer;
    const problem = header(REJECTED) && text();
    // A page that is being left keeps its spent token too, so that Back and send is a repeat.
    if (status < 500 && !(status === 409 && header('Retry-After')) && !header('HX-Redirect')) {
      const holders = () =>
        [...document.querySelectorAll<HTMLInputElement>(TOKEN)].filter(({ value }) => value === sent);
      // A redirect hides the header. The page's own route has the guard, since it rendered a token.
      const next =
        header(HEADER) ??
        (holders()[0] &&
          (
            await fetch(location.href, { method: 'HEAD', headers: { [HEADER]: 'next' }, cache: 'no-store' })
          ).headers.get(HEADER));
      if (next) for (const input of holders()) input.value = next;
    }
    if (problem) show(form, JSON.parse(await problem) as Problem);
  } catch {
    // The form keeps its token, and the server will say what became of it.
  } finally {
    free(form);
  }
}

interface Problem {
  notice: { text: string; href?: string; label: string };
}

function show(form: Form, problem: Problem): void {
  if (
    !form.dispatchEvent(
      new CustomEvent('subtoken:rejected', { detail: problem, bubbles: true, cancelable: true }),
    )
  )
    return;
  const { text, href, label } = problem.notice;
  const notice = document.createElement('p');
  notice.setAttribute('role', 'alert');
  notice.setAttribute('data-subtoken-notice', '');
  notice.append(
    text,
    ' ',
    href ? Object.assign(document.createElement('a'), { href, textContent: label }) : '',
  );
  form.append(notice);
}

const answerOf = (response: Response): Answer => [
  response.status,
  (name) => response.headers.get(name),
  () => response.clone().text(),
];

async function send(form: Form, url: string, init: RequestInit): Promise<Response> {
  const headers = new Headers(init.headers);
  const sent = begin(form);
  headers.set(HEADER, sent);
  let response: Response | undefined;
  try {
    return (response = await fetch(url, { ...init, headers }));
  } finally {
    await end(form, sent, response && answerOf(response));
  }
}

function on<Detail>(
  type: string,
  listener: (event: CustomEvent<Detail>, form: Form) => void,
  capture = false,
): void {
  addEventListener(
    type,
    (event) => {
      const form = formOf(event.target);
      if (form) listener(event as CustomEvent<Detail>, form);
    },
    capture,
  );
}

function block(event: Event): void {
  event.preventDefault();
  event.stopImmediatePropagation();
}

function freeNavigations(): void {
  for (const [form, timer] of busy) if (timer) free(form);
}

const isGet = (method = 'get') => /^get$/i.test(method);

// Turbo and htmx run a script again when they swap it in.
if (typeof document !== 'undefined' && !('subTokenFetch' in globalThis)) {
  globalThis.subTokenFetch = async (form, init, submitter) => {
    if (busy.has(form)) return undefined;
    const data = new FormData(form, submitter);
    // Read as attributes, because a field named "action" hides the property.
    const setting = (name: string) => submitter?.getAttribute(`form${name}`) ?? form.getAttribute(name);
    const body = setting('enctype') === 'multipart/form-data' ? data : new URLSearchParams(data as never);
    return send(form, setting('action') ?? '', { method: 'POST', body, ...init });
  };

  on('submit', (event, form) => busy.has(form) && block(event), true);
  on('submit', (event, form) => {
    if (event.defaultPrevented || busy.has(form)) return;
    mark(form, setTimeout(free, NAVIGATION_MS, form));
    // A listener after this one can still cancel the submit.
    setTimeout(() => event.defaultPrevented && busy.get(form) && free(form));
  });

  // A quick answer brings the next token before a double click or a held Enter key is over.
  addEventListener(
    'click',
    (event) => {
      const button = (event.target as Element).closest?.<HTMLButtonElement>('button,input');
      if (event.detail > 1 && button?.type === 'submit' && formOf(button)) block(event);
    },
    true,
  );
  addEventListener('keydown', (event) => {
    const field = event.target as HTMLInputElement;
    if (event.repeat && event.key === 'Enter' && field.type !== 'textarea' && formOf(field.form))
      event.preventDefault();
  });

  addEventListener('pageshow', freeNavigations);
  (globalThis as { navigation?: EventTarget }).navigation?.addEventListener('navigateerror', freeNavigations);

  // htmx 4
  on<{ ctx: { request: RequestInit; fetch: unknown } }>('htmx:before:request', (event, form) => {
    const { ctx } = event.detail;
    if (isGet(ctx.request.method)) return;
    if (busy.has(form)) block(event);
    ctx.fetch = (url: string, init: RequestInit) => send(form, url, init);
  });

  // htmx 2
  on<{ xhr: XMLHttpRequest; requestConfig: { verb: string } }>(
    'htmx:beforeSend',
    ({ detail: { xhr, requestConfig } }, form) => {
      if (isGet(requestConfig.verb)) return;
      const sent = begin(form);
      xhr.setRequestHeader(HEADER, sent);
      xhr.addEventListener('loadend', () => {
        void end(
          form,
          sent,
          xhr.status
            ? [xhr.status, (name) => xhr.getResponseHeader(name), () => xhr.responseText]
            : undefined,
        );
      });
    },
  );

  // Turbo
  on<{ fetchOptions: { method: string; headers: Record<string, string> } }>(
    'turbo:before-fetch-request',
    ({ detail: { fetchOptions } }, form) => {
      if (isGet(fetchOptions.method)) return;
      const sent = (fetchOptions.headers[HEADER] = begin(form));
      let ending: Promise<void> | undefined;
      const receive = (event: Event) => {
        const { response } = (event as CustomEvent<{ fetchResponse: { response: Response } }>).detail
          .fetchResponse;
        if (response.headers.has(REJECTED)) block(event);
        ending = end(form, sent, answerOf(response));
      };
      form.addEventListener('turbo:before-fetch-response', receive);
      form.addEventListener(
        'turbo:submit-end',
        () => {
          form.removeEventListener('turbo:before-fetch-response', receive);
          if (!ending) free(form);
        },
        { once: true },
      );
    },
  );
}
