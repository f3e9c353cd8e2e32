// The warnings that figures are stale, or cloud actions paused. It polls, since a dead worker sends no message.
(() => {
  const POLL_MS = 10_000;
  const banner = document.getElementById("stale");
  if (!banner) return;

  async function load() {
    if (document.hidden) return;
    try {
      const response = await fetch(banner.dataset.url, { signal: AbortSignal.timeout(POLL_MS) });
      if (!response.ok || response.redirected) return;
      const fresh = Object.assign(document.createElement("div"), { innerHTML: await response.text() });
      // The same words stay in place, so that they are announced once and keep the focus.
      if (fresh.textContent.trim() !== banner.textContent.trim()) banner.replaceChildren(...fresh.childNodes);
    } catch {
      // With no server, what the banner says still holds.
    }
  }

  setInterval(load, POLL_MS);
  document.addEventListener("visibilitychange", load);
})();
