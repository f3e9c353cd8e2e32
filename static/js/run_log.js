// Follows a run's log. Text is only ever added, so a reader keeps their place and their selection.
(() => {
  const log = document.getElementById("log");
  if (!log) return;
  const MOST_CHARACTERS = 1_000_000;
  const unfinished = document.getElementById("log-unfinished");
  const jump = document.getElementById("log-follow");
  const element = (name, textContent) => Object.assign(document.createElement(name), { textContent });
  const atEnd = () => log.scrollHeight - log.scrollTop - log.clientHeight < 8;
  const toEnd = () => (log.scrollTop = log.scrollHeight);
  const selects = (node) => !getSelection().isCollapsed && getSelection().containsNode(node, true);
  let busy = false;

  function add(fresh) {
    const following = atEnd() && !selects(log);
    if (fresh.skipped) unfinished.before(element("i", "Lines are left out here. They are in the whole text.\n"));
    if (fresh.lines) unfinished.before(element("span", fresh.lines));
    if (unfinished.textContent !== fresh.unfinished) unfinished.textContent = fresh.unfinished;
    log.dataset.after = fresh.after;
    if (fresh.lines || fresh.unfinished) document.getElementById("log-empty").hidden = true;
    if (following) {
      forgetTheOldest();
      toEnd();
    }
    jump.hidden = atEnd();
  }

  function forgetTheOldest() {
    let excess = log.textContent.length - MOST_CHARACTERS;
    if (excess <= 0) return;
    while (excess > 0) excess -= log.removeChild(log.firstChild).textContent.length;
    log.prepend(element("i", "Earlier lines are in the whole text.\n"));
  }

  async function load() {
    if (busy) return;
    busy = true;
    try {
      const response = await fetch(`${log.dataset.url}?after=${log.dataset.after}`, { signal: AbortSignal.timeout(15_000) });
      const fresh = await response.json();
      // The unfinished line is the only one that is redrawn, so that waits while it is selected.
      if (!(unfinished.textContent && selects(unfinished))) add(fresh);
    } catch {
      // live.js tells of a lost connection, and the next refresh asks from the same place.
    }
    busy = false;
  }

  document.addEventListener("page-refreshed", load);
  log.addEventListener("scroll", () => (jump.hidden = atEnd()));
  jump.addEventListener("click", () => {
    log.focus();
    toEnd();
  });
  toEnd();
})();
