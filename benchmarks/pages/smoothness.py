"""How the fleet page behaves in Chromium while it keeps itself current."""

from dataclasses import dataclass

from tests.support.browser import Visitor, chromium, wait_until_live

_REFRESHES = 5
# Scrolls all the while. Each refresh is made to differ in every tile, as when agents report.
_WATCH = """(wanted) => new Promise((done) => {
  const gaps = [], tasks = [];
  let refreshes = 0, last = performance.now();
  new PerformanceObserver((list) => tasks.push(...list.getEntries().map((task) => task.duration)))
    .observe({ type: "longtask" });
  const realFetch = window.fetch;
  window.fetch = async (...request) => new Response((await (await realFetch(...request)).text())
    .replace(/(class="reading">|style="width: )[\\d.]+/g,
      (_, start) => start + Math.floor(Math.random() * 100)));
  document.addEventListener("page-refreshed", () => refreshes++);
  requestAnimationFrame(function frame(now) {
    gaps.push(now - last);
    last = now;
    scrollTo(0, (gaps.length * 4) % 3000);
    if (refreshes < wanted) return requestAnimationFrame(frame);
    done({ gaps: gaps.slice(1), tasks, elements: document.querySelectorAll("*").length });
  });
})"""


@dataclass(frozen=True)
class Smoothness:
    elements: int
    frame_gaps_ms: list[float]
    long_tasks_ms: list[float]

    @property
    def is_smooth(self) -> bool:
        """A person notices a pause of 100 ms."""
        return max(self.frame_gaps_ms) <= 100

    def __str__(self) -> str:
        gaps = sorted(self.frame_gaps_ms)
        return (
            f"{self.elements:,} elements; over {_REFRESHES} live updates, "
            f"{len(self.long_tasks_ms)} tasks over 50 ms, and frame gaps of "
            f"{gaps[len(gaps) * 95 // 100]:.0f} ms at the 95th percentile and "
            f"{gaps[-1]:.0f} ms at most"
        )


def of_page(server_url: str, path: str, cookie: tuple[str, str]) -> Smoothness:
    with chromium() as browser, Visitor(browser, server_url) as visitor:
        page = visitor.open("/healthz")
        page.context.add_cookies([{"name": cookie[0], "value": cookie[1], "url": server_url}])
        page.goto(path)
        wait_until_live(page)
        seen = page.evaluate(_WATCH, _REFRESHES)
    return Smoothness(seen["elements"], seen["gaps"], seen["tasks"])
