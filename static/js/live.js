// Keeps a page current. The websocket names what changed; the page then fetches itself again and
// patches its [data-live] regions in place, so that focus, selection and scrolling survive.
(() => {
  const LEAST_GAP_MS = 1000;
  const POLL_MS = 10_000; // staleness sends no message, and neither does a dead link
  const SILENCE_MS = 15_000;
  const status = document.getElementById("connection");
  const banner = document.getElementById("offline");
  const regions = () => [...document.querySelectorAll("[data-live]")];
  // A form is not fetched again. It may be the answer to a POST.
  const isLive = regions().length > 0;

  let socket, heardAt, attempts = 0;
  let updatedAt = new Date(), fetchFailed = false, socketLost = false;
  let timer, inFlight, wanted = false, notBefore = 0;

  const sameKind = (a, b) => a.className === b.className || a.classList[0] === b.classList[0];
  const alike = (a, b) => a.nodeName === b.nodeName && a.id === b.id && sameKind(a, b);

  function patch(old, fresh) {
    if (old.isEqualNode(fresh)) return;
    if (old.nodeType !== Node.ELEMENT_NODE) {
      old.nodeValue = fresh.nodeValue;
      return;
    }
    if (old.getAttribute("data-chart") && fresh.getAttribute("data-chart")) {
      old.dataset.chart = fresh.dataset.chart; // Plotly owns the rest of it
      return;
    }
    for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    for (const name of fresh.getAttributeNames()) {
      const value = fresh.getAttribute(name);
      if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    }

    let next = old.firstChild;
    for (let child = fresh.firstChild, following; child; child = following) {
      following = child.nextSibling;
      let match = next;
      // Elements are looked for further on, so that one added or removed disturbs no other.
      while (match && !alike(match, child)) match = child.nodeType === Node.ELEMENT_NODE ? match.nextSibling : null;
      if (!match) {
        old.insertBefore(child, next);
        continue;
      }
      while (next !== match) next = discard(next);
      patch(match, child);
      next = match.nextSibling;
    }
    while (next) next = discard(next);
  }

  function discard(node) {
    const following = node.nextSibling;
    node.remove();
    return following;
  }

  // A row that changes places is built anew, so the focus moves to its twin.
  function keepingFocus(change) {
    const focused = document.activeElement;
    const holder = focused?.closest("[id]");
    change();
    if (!holder || focused.isConnected) return;
    const rebuilt = document.getElementById(holder.id);
    if (!rebuilt) return;
    const candidates = focused === holder ? [rebuilt] : [...rebuilt.querySelectorAll(focused.localName)];
    const purpose = (element) => element.getAttribute("href") ?? element.textContent;
    candidates.find((element) => purpose(element) === purpose(focused))?.focus({ preventScroll: true });
  }

  function keepingTicks(change) {
    const boxes = () => regions().flatMap((region) => [...region.querySelectorAll("[type=checkbox]")]);
    const key = (box) => `${box.name}=${box.value}`;
    const chosen = new Map(boxes().filter((box) => box.checked !== box.defaultChecked).map((box) => [key(box), box.checked]));
    change();
    if (chosen.size) for (const box of boxes()) box.checked = chosen.get(key(box)) ?? box.checked;
  }

  function patchRegions(page) {
    for (const region of regions()) {
      const fresh = page.getElementById(region.id);
      if (fresh) patch(region, fresh);
    }
  }

  async function refresh() {
    inFlight?.abort();
    const mine = (inFlight = new AbortController());
    const timeout = setTimeout(() => mine.abort(), SILENCE_MS);
    const started = Date.now();
    wanted = false;
    try {
      const response = await fetch(location.href, { headers: { "X-Live-Refresh": "1" }, signal: mine.signal });
      // Logged out, or the page is gone or refused: let the server say so.
      if (response.redirected || (response.status >= 400 && response.status < 500)) return location.reload();
      if (!response.ok) throw new Error(response.statusText);
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      await new Promise((resume) => setTimeout(resume)); // lets a frame in, on a large page
      mine.signal.throwIfAborted();
      keepingFocus(() => keepingTicks(() => patchRegions(page)));
      document.dispatchEvent(new Event("page-refreshed"));
      [updatedAt, fetchFailed] = [new Date(), false];
    } catch {
      if (inFlight === mine) fetchFailed = true;
    } finally {
      clearTimeout(timeout);
    }
    if (inFlight !== mine) return;
    inFlight = null;
    // A slow page asks less often, so that open tabs cannot swamp the server.
    notBefore = Date.now() + Math.max(LEAST_GAP_MS, 4 * (Date.now() - started));
    showState();
    if (wanted) refreshSoon();
  }

  function refreshSoon() {
    wanted = true;
    if (!isLive || inFlight || timer || document.hidden) return;
    // Timers keep only 32 bits, so a long-past deadline could wrap round to weeks ahead.
    const wait = Math.max(0, notBefore - Date.now());
    timer = setTimeout(() => {
      timer = null;
      if (wanted) refresh();
    }, wait);
  }

  function showState() {
    const lost = socketLost || fetchFailed;
    const live = !lost && socket?.readyState === WebSocket.OPEN;
    status.dataset.state = lost ? "lost" : live ? "live" : "connecting";
    status.querySelector("[data-words]").textContent = lost ? "Reconnecting…" : live ? "Live" : "Connecting…";
    banner.hidden = !lost || !isLive;
    banner.querySelector("[data-words]").textContent =
      `The live connection is lost. These figures are from ${updatedAt.toLocaleTimeString()}. Reconnecting…`;
  }

  function connect() {
    socket = new WebSocket(`${location.origin.replace("http", "ws")}/ws/live/`);
    heardAt = Date.now();
    socket.onopen = () => {
      if (socketLost) refreshSoon();
      document.dispatchEvent(new Event("live-connected"));
      [attempts, socketLost] = [0, false];
      showState();
    };
    socket.onmessage = ({ data }) => {
      heardAt = Date.now();
      if (data === "pong") return;
      const { topic } = JSON.parse(data);
      document.dispatchEvent(new CustomEvent("live-topic", { detail: topic }));
      if (regions().some((region) => region.dataset.live.includes(topic))) refreshSoon();
    };
    socket.onclose = reconnect;
  }

  function reconnect() {
    socket.onclose = socket.onmessage = socket.onopen = null;
    socket.close();
    [socket, socketLost] = [null, true];
    showState();
    if (!attempts) refreshSoon();
    setTimeout(connect, Math.min(8000, 500 * 2 ** attempts++) * (0.5 + Math.random()));
  }

  setInterval(() => {
    if (!socket || document.hidden) heardAt = Date.now();
    else if (Date.now() - heardAt > SILENCE_MS) reconnect();
    else if (socket.readyState === WebSocket.OPEN) socket.send("ping");
    if (Date.now() - updatedAt > POLL_MS) refreshSoon();
  }, 5000);

  function show(url) {
    history.replaceState(null, "", url);
    for (const region of regions()) region.ariaBusy = "true";
    refresh();
  }

  let typing;
  function filter(event) {
    const form = event.target.closest("[data-filters]");
    if (!form) return;
    event.preventDefault();
    const url = new URL(location.href);
    url.searchParams.delete("page");
    for (const [name, value] of new FormData(form)) value ? url.searchParams.set(name, value) : url.searchParams.delete(name);
    clearTimeout(typing);
    typing = setTimeout(() => show(url), event.target.type === "search" ? 300 : 0);
  }

  document.addEventListener("input", filter);
  document.addEventListener("submit", filter);
  document.addEventListener("click", (event) => {
    const link = event.target.closest("a[data-in-place]");
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    show(link.href);
  });
  document.addEventListener("visibilitychange", () => document.hidden || refreshSoon());
  connect();
})();
