// The card that lists what else the model might have said, by pointer, touch or arrow keys.

const MARGIN_PX = 8;
const INVISIBLE = { " ": "␣", "\n": "↵", "\t": "⇥" };

export const tokensOf = new WeakMap();

const card = document.getElementById("alternatives");
let current = null;

export function offerAlternatives(scroller) {
  // Not on "over", which also fires when text streams in under a pointer at rest.
  const point = ({ target }) => show(tokensOf.has(target) ? target : null);
  document.addEventListener("mousemove", point);
  document.addEventListener("click", point);
  scroller.addEventListener("keydown", step);
  scroller.addEventListener("focusout", () => show(null));
  scroller.addEventListener("scroll", () => current && place());
  document.addEventListener("input", () => show(null));
  document.addEventListener("keydown", ({ key }) => key === "Escape" && show(null));
}

function step(event) {
  const { target, key } = event;
  if (!target.matches(".tokens") || event.altKey || event.shiftKey) return;
  const first = target.firstElementChild;
  const last = target.lastElementChild;
  const isInside = current?.parentElement === target;
  const next = {
    ArrowRight: isInside ? current.nextElementSibling : first,
    ArrowLeft: isInside ? current.previousElementSibling : last,
    Home: first,
    End: last,
  }[key];
  if (!next) return;
  event.preventDefault();
  next.scrollIntoView({ block: "nearest" });
  show(next);
}

function show(span) {
  if (span === current) return;
  current?.classList.remove("current");
  current = span;
  card.hidden = !span;
  if (!span) return;
  span.classList.add("current");
  const tokens = tokensOf.get(span);
  card.replaceChildren(...tokens.map((token, index) => table(token, index, tokens.length)));
  place();
}

function place() {
  const token = current.getBoundingClientRect();
  const { width, height } = card.getBoundingClientRect();
  const fitsBelow = token.bottom + height + 2 * MARGIN_PX < innerHeight;
  const top = fitsBelow ? token.bottom + MARGIN_PX : token.top - height - MARGIN_PX;
  const left = Math.min(token.left, innerWidth - width - MARGIN_PX);
  card.style.top = `${Math.max(MARGIN_PX, top)}px`;
  card.style.left = `${Math.max(MARGIN_PX, left)}px`;
}

function table(chosen, index, count) {
  const element = document.createElement("table");
  if (count > 1) element.createCaption().textContent = `Token ${index + 1} of ${count}`;
  const isChosen = ({ token }) => token === chosen.token;
  const likeliest = chosen.top_logprobs;
  for (const entry of likeliest.some(isChosen) ? likeliest : [...likeliest, chosen]) {
    const row = element.insertRow();
    const share = Math.exp(entry.logprob);
    row.classList.toggle("chosen", isChosen(entry));
    row.style.setProperty("--share", share.toFixed(3));
    row.insertCell().textContent = label(entry.token);
    row.insertCell().textContent = share < 0.001 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;
  }
  return element;
}

function label(token) {
  return token.replace(/^bytes:(?=\\x)/, "").replace(/[ \n\t]/g, (blank) => INVISIBLE[blank]);
}
