// The cost explorer's bars, for charts.js to draw.
window.figures = {
  spend({ series, interval, x_range }, { colour, asText, frame, axis }) {
    const data = series.map((group, index) => ({
      type: "bar",
      name: asText(group.name),
      x: group.x,
      y: group.y,
      width: group.days.map((days) => 0.75 * days * 864e5),
      customdata: group.links,
      hovertext: group.amounts.map((amount, i) => asText(interval === "week" ? `${amount}, ${group.periods[i]}` : amount)),
      hovertemplate: "%{hovertext}",
      marker: {
        color: colour(group.colour || `series-${index % 8}`),
        pattern: { shape: group.hatched.map((on) => (on ? "/" : "")), fillmode: "overlay", fgcolor: colour("surface"), fgopacity: 0.8, size: 6, solidity: 0.3 },
      },
    }));
    const months = (Date.parse(x_range[1].slice(0, 10)) - Date.parse(x_range[0].slice(0, 10))) / (30.4 * 864e5);
    const nticks = innerWidth < 500 ? 4 : 7;
    const ticks = {
      day: { hoverformat: "%a %-d %b %Y", tickformat: "%-d %b", ...(months < 0.25 && { dtick: innerWidth < 500 ? 2 * 864e5 : 864e5 }) },
      week: { unifiedhovertitle: { text: "Week %{x|%V of %G}" }, tickformat: "%-d %b", ...(months < 0.5 && { dtick: 7 * 864e5 }) },
      month: { hoverformat: "%B %Y", tickformat: "%b %Y", tick0: "2000-01-16", dtick: `M${Math.ceil(months / nticks)}` },
    };
    const layout = {
      ...frame,
      barmode: "relative", // what is negative hangs below the line
      hovermode: "x unified",
      showlegend: true,
      xaxis: { ...axis, type: "date", range: x_range, showgrid: false, nticks, tickangle: 0, ...ticks[interval] },
      yaxis: { ...axis, fixedrange: true, rangemode: "tozero", nticks: 6, ticklabelstandoff: 6, tickprefix: "$" },
    };
    return { data, layout };
  },
};
