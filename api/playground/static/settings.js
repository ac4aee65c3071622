// The settings form, as fields of a request.

const ALTERNATIVES = 5;

const form = document.getElementById("settings");
const toggle = document.getElementById("show-settings");

export function offerSettings() {
  form.onsubmit = (event) => event.preventDefault();
  toggle.onclick = () => setOpen(toggle.ariaExpanded !== "true");
}

/** Null if a field is not valid, which the browser then points at. An empty one is left out. */
export function readSettings() {
  if (!form.checkValidity()) {
    setOpen(true);
    form.reportValidity();
    return null;
  }
  const { instructions, effort, shade } = form.elements;
  const fields = { return_token_ids: true }; // They count the tokens, shaded or not.
  for (const input of form.querySelectorAll("[type=number]")) {
    if (input.value) fields[input.name] = input.valueAsNumber;
  }
  if (instructions.value.trim()) fields.instructions = instructions.value;
  if (effort.value) fields.reasoning = { effort: effort.value };
  if (shade.checked) fields.top_logprobs = ALTERNATIVES;
  return fields;
}

/** It matters only on a narrow screen. A wide one always shows the form. */
function setOpen(isOpen) {
  toggle.ariaExpanded = String(isOpen);
  form.classList.toggle("open", isOpen);
  if (isOpen) form.focus(); // Not a field, which would raise a phone's keyboard.
}
