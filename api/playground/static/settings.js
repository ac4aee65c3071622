// The settings form, as fields of a request.

const ALTERNATIVES = 5;
// The browser's own number fields drop what they cannot read, which turns 0,7 into 7.
const NUMBERS = {
  decimal: { name: "a number", pattern: /^(\d+[.,]?\d*|[.,]\d+)(e-?\d+)?$/i },
  numeric: { name: "a whole number", pattern: /^\d+$/ },
};

const form = document.getElementById("settings");
const toggle = document.getElementById("show-settings");
const numbers = [...form.querySelectorAll("[inputmode]")];

export function offerSettings() {
  form.onsubmit = (event) => event.preventDefault();
  form.oninput = checkNumbers;
  toggle.onclick = () => setOpen(toggle.ariaExpanded !== "true");
}

export function closeSettings() {
  setOpen(false);
}

/** Puts the focus on the first wrong field, if there is one, and says what it must be. */
export function pointAtMistake() {
  checkNumbers();
  const wrong = numbers.find((input) => !input.validity.valid);
  if (!wrong) return "";
  setOpen(true);
  wrong.focus();
  return wrong.validationMessage;
}

/** An empty field is left out. */
export function readSettings() {
  const { instructions, effort, shade } = form.elements;
  const fields = { return_token_ids: true }; // They count the tokens, shaded or not.
  for (const input of numbers) {
    if (input.value.trim()) fields[input.name] = numberIn(input);
  }
  if (instructions.value.trim()) fields.instructions = instructions.value;
  if (effort.value) fields.reasoning = { effort: effort.value };
  if (shade.checked) fields.top_logprobs = ALTERNATIVES;
  return fields;
}

/** What the page calls a field of the API, if it has that field. */
export function labelOf(param) {
  const name = { "reasoning.effort": "effort", top_logprobs: "shade" }[param] ?? param;
  const parts = form.elements.namedItem(name)?.labels[0].childNodes ?? [];
  return [...parts].find((part) => part instanceof Text)?.data.trim();
}

export function saveSettings() {
  return Object.fromEntries([...form.elements].map((field) => [field.name, field[stateOf(field)]]));
}

export function restoreSettings(saved) {
  for (const field of form.elements) {
    if (field.name in saved) field[stateOf(field)] = saved[field.name];
  }
}

function stateOf(field) {
  return field.type === "checkbox" ? "checked" : "value";
}

function checkNumbers() {
  for (const input of numbers) {
    const { min, max } = input.dataset;
    const number = numberIn(input);
    const isRight = !input.value.trim() || (number >= Number(min) && number <= Number(max));
    const rule = `${NUMBERS[input.inputMode].name} from ${min} to ${max}`;
    input.setCustomValidity(isRight ? "" : `${labelOf(input.name)} must be ${rule}.`);
  }
}

function numberIn(input) {
  const text = input.value.trim();
  return NUMBERS[input.inputMode].pattern.test(text) ? Number(text.replace(",", ".")) : NaN;
}

/** It matters only on a narrow screen. A wide one always shows the form. */
function setOpen(isOpen) {
  toggle.ariaExpanded = String(isOpen);
  form.classList.toggle("open", isOpen);
  if (isOpen) form.focus(); // Not a field, which would raise a phone's keyboard.
}
