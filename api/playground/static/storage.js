// Keeps the page's state across a reload, for this tab alone.

const NAME = "headrace-playground-1"; // A new shape of state needs a new name.

// The tokens behind the shades take far more room than the text, so they are the first to go.
const WITH_SHADES = (key, value) => (key === "bytes" ? undefined : value);
const WITHOUT_SHADES = (key, value) => (key === "tokens" ? [] : value);

export function keepForTab(save, restore) {
  const saved = attempt(() => JSON.parse(sessionStorage.getItem(NAME)));
  if (saved) restore(saved);
  // A phone may discard a tab that is out of sight without any further event.
  document.addEventListener("visibilitychange", () => document.hidden && store(save()));
  window.addEventListener("pagehide", () => store(save()));
}

function store(state) {
  attempt(() => sessionStorage.removeItem(NAME)); // If nothing fits, no stale chat comes back.
  [WITH_SHADES, WITHOUT_SHADES].some((replacer) =>
    attempt(() => {
      sessionStorage.setItem(NAME, JSON.stringify(state, replacer));
      return true;
    }),
  );
}

/** Storage may be full or forbidden, and the page works without it. */
function attempt(action) {
  try {
    return action();
  } catch {
    return null;
  }
}
