// The recommender's figures, for charts.js to draw.
window.figures = {
  frontier({ rows }, { colour, asText, frame, axis }) {
    const points = (some) => ({ type: "scatter", x: some.map((r) => r.hours), y: some.map((r) => r.cost) });
    const best = rows.filter((r) => r.best);
    const colours = { Spot: "series-0", "On-demand": "series-1", "Our own": "series-2" };
    const markets = Object.entries(colours).map(([market, name]) => {
      const some = rows.filter((r) => r.market === market);
      return {
        ...points(some),
        name: market,
        mode: "markers",
        marker: { color: colour(name), size: some.map((r) => (r.best ? 11 : 7)), opacity: some.map((r) => (r.best ? 1 : 0.45)), line: { width: 0 } },
        text: some.map((r) => asText(`${r.name}, ${r.gpus}`)),
        hovertemplate: `%{text}<br>${market}: %{y:$,.2f} in %{x:,.1f} h<extra></extra>`,
      };
    });
    const line = { ...points(best), name: "Frontier", mode: "lines", hoverinfo: "skip", line: { color: colour("muted"), width: 1.4, dash: "dot" } };
    const label = (row, text) => ({
      x: Math.log10(row.hours), y: Math.log10(row.cost), text: `${text}: ${asText(row.gpus)}`,
      showarrow: false, yanchor: "top", yshift: -6, font: { color: colour("text") },
    });
    // Plotly's own log ticks lose their units. The padding keeps near-equal options from looking far apart.
    const log = (values, written) => {
      const range = [Math.min(...values) / 1.6, Math.max(...values) * 1.6].map(Math.log10);
      const steps = range[1] - range[0] > 2.5 ? [1] : [1, 2, 5];
      const tickvals = Array.from({ length: 20 }, (_, n) => steps.map((step) => step * 10 ** (n - 4))).flat();
      const ticktext = tickvals.map((value) => written(value.toLocaleString("en", { notation: "compact" })));
      return { ...axis, type: "log", range, tickvals, ticktext, tickangle: 0 };
    };
    return {
      data: [line, ...markets.filter((trace) => trace.x.length)],
      layout: {
        ...frame,
        hovermode: "closest",
        showlegend: true,
        xaxis: log(rows.map((r) => r.hours), (text) => `${text} h`),
        yaxis: { ...log(rows.map((r) => r.cost), (text) => `$${text}`), ticklabelstandoff: 6 },
        annotations: [label(best[0], "Cheapest")],
      },
    };
  },

  memory({ rows }, { colour, asText, frame, axis }) {
    const bar = (name, shade, size) => ({
      type: "bar", orientation: "h", name, marker: { color: colour(shade) },
      y: rows.map((r) => asText(r.name)), x: rows.map(size),
      hovertemplate: `${name}: %{x:,.1f} GiB<extra></extra>`,
    });
    const parts = Object.keys(rows[0].parts).map((name, index) => bar(name, `series-${index}`, (r) => r.parts[name]));
    const used = parts.filter((trace) => trace.x.some((gib) => gib >= 0.05));
    return {
      data: [...used, bar("Margin", "faint", (r) => r.margin), bar("Headroom", "line", (r) => r.free)],
      layout: {
        ...frame,
        hovermode: "closest",
        dragmode: false,
        bargap: rows.length > 3 ? 0.4 : 0.65,
        xaxis: { ...axis, ticksuffix: " GiB", nticks: 5, tickangle: 0 },
        yaxis: { ...axis, autorange: "reversed", showgrid: false, ticklabelstandoff: 6 },
      },
    };
  },
};
