// Draws each `figure[data-chart]` with Plotly, which is loaded only by a page that has one.

const DIVERGED = 3; // times the highest point of a typical curve
const WIDE_RANGE = 1000; // from lowest to highest, beyond which the scale is logarithmic
const MOST_DOTS = 12;
const hidden = new Set(); // the keys of lines
const choices = new WeakMap(); // by figure: `isLog` and `showsAll` as the user set them
let library;

export async function drawCharts(part) {
  for (const button of part.querySelectorAll("[data-line]")) {
    button.ariaPressed = !hidden.has(button.dataset.line);
  }
  if (!part.querySelector("[data-chart]")) return;
  await (library ??= loadLibrary());
  part.querySelectorAll("[data-chart]").forEach(draw);
}

function loadLibrary() {
  const script = document.createElement("script");
  script.src = `${document.body.dataset.base}/plotly.js`;
  document.head.append(script);
  return new Promise((loaded) => script.addEventListener("load", loaded));
}

function draw(figure) {
  const { lines, leastTop, isLoss, xUnit } = JSON.parse(figure.dataset.chart);
  const choice = choices.get(figure) ?? {};
  const shown = lines.filter(({ key }) => !hidden.has(key));
  const curves = shown.map(({ points }) => points.map(([, y]) => y).filter((y) => y !== null));
  const ceiling = isLoss ? ceilingOf(curves) : Infinity;
  const offChart = curves.filter((curve) => curve.some((y) => y > ceiling)).length;
  let values = curves.flat().filter((y) => choice.showsAll || y <= ceiling);
  const isWide = Math.min(...values) > 0 && Math.max(...values) > WIDE_RANGE * Math.min(...values);
  const isLog = choice.isLog ?? (leastTop === null && isWide);
  if (isLog) values = values.filter((y) => y > 0).map(Math.log10);

  const [logButton, allButton] = figure.querySelectorAll("[data-choice]");
  if (logButton) {
    logButton.ariaPressed = isLog;
    allButton.ariaPressed = Boolean(choice.showsAll);
    allButton.hidden = !offChart;
    allButton.textContent = `${offChart} diverged`;
  }
  const plot = figure.querySelector(".plot");
  const view = [isLog, choice.showsAll, shown.length].join(); // a zoom lasts until this changes
  if (plot.dataset.shown === view + figure.dataset.chart) return;
  plot.dataset.shown = view + figure.dataset.chart;
  const lastX = Math.max(...shown.map(({ points }) => points.at(-1)?.[0] ?? 0));
  const axis = { automargin: true, zeroline: false, exponentformat: "e", minexponent: 4, ticklabelstandoff: 4 };
  const layout = {
    uirevision: view,
    showlegend: false,
    hovermode: "closest",
    margin: { l: 30, r: 8, t: 6, b: 22 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: "system-ui, sans-serif", size: 11 },
    hoverlabel: { namelength: -1 },
    xaxis: { ...axis, showgrid: false, exponentformat: "SI", ticksuffix: xUnit, dtick: lastX <= 6 ? 1 : undefined },
    yaxis: {
      ...axis,
      type: isLog ? "log" : "linear",
      minorloglabels: "complete",
      range: padded(leastTop === null ? values : [0, leastTop, ...values]),
    },
  };
  const settings = { displayModeBar: false, responsive: true, doubleClick: "reset", showTips: false };
  Plotly.react(plot, shown.map(traceOf), layout, settings);
}

/** Returns the value above which a loss has diverged, as judged by the other curves. */
function ceilingOf(curves) {
  const tops = curves.filter((curve) => curve.length).map((curve) => Math.max(...curve));
  const typical = tops.sort((a, b) => a - b)[(tops.length - 1) >> 1];
  return tops.length > 2 && typical > 0 ? DIVERGED * typical : Infinity;
}

function padded(values) {
  if (!values.length) return undefined;
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const margin = (high - low) / 20 || Math.abs(high) / 10 || 1;
  return [low - margin, high + margin];
}

function traceOf({ label, colour, dash, points }) {
  return {
    name: label.replace(/[&<>]/g, (letter) => `&#${letter.charCodeAt(0)};`), // Plotly reads tags
    x: points.map(([x]) => x),
    y: points.map(([, y]) => y),
    mode: points.length > MOST_DOTS ? "lines" : "lines+markers",
    line: { color: colour, width: 2, dash: dash ? dash.replace(" ", "px,") + "px" : "solid" },
    marker: { size: 5 },
    hovertemplate: `%{y:.6~g} at %{x:,.6~r}${label && "<br>%{fullData.name}"}<extra></extra>`,
  };
}

document.addEventListener("click", (event) => {
  const button = event.target.closest("[data-line], [data-choice]");
  if (!button) return;
  const { line, choice } = button.dataset;
  const figure = button.closest("figure");
  if (choice) choices.set(figure, { ...choices.get(figure), [choice]: button.ariaPressed !== "true" });
  else if (!hidden.delete(line)) hidden.add(line);
  drawCharts(document);
});
