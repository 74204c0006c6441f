// Draws each `figure[data-chart]` with Plotly, which is loaded only by a page that has one.

const DIVERGED = 3; // times a loss's own first value
const WIDE_RANGE = 1000; // from lowest to highest, beyond which the scale is logarithmic
const MOST_DOTS = 12;
const MOST_IN_ONE_LABEL = 10;
const hidden = new Set(); // the keys of lines
const choices = new WeakMap(); // by figure: `isLog`, `showsAll`, `xZoom` and `yZoom`, if the user has set them
let library;

export async function drawCharts(fragment) {
  for (const button of fragment.querySelectorAll("[data-line]")) {
    button.ariaPressed = !hidden.has(button.dataset.line);
  }
  if (!fragment.querySelector("[data-chart]")) return;
  await (library ??= loadLibrary());
  fragment.querySelectorAll("[data-chart]").forEach(draw);
}

function loadLibrary() {
  const script = document.createElement("script");
  script.src = `${document.body.dataset.base}/plotly.js`;
  document.head.append(script);
  return new Promise((loaded) => script.addEventListener("load", loaded));
}

function choose(figure, changes) {
  choices.set(figure, { ...choices.get(figure), ...changes });
  draw(figure);
}

function draw(figure) {
  const { lines, leastTop, isLoss, xUnit } = JSON.parse(figure.dataset.chart);
  const choice = choices.get(figure) ?? {};
  const shown = lines.filter(({ key }) => !hidden.has(key));
  const ceiling = isLoss ? ceilingOf(shown.map((line) => valuesOf(line))) : Infinity;
  const diverged = shown.filter((line) => valuesOf(line).some((y) => y > ceiling));
  const fits = (y) => choice.showsAll || y <= ceiling;
  const all = shown.flatMap((line) => valuesOf(line)).filter(fits);
  const isWide = Math.min(...all) > 0 && Math.max(...all) > WIDE_RANGE * Math.min(...all);
  const isLog = choice.isLog ?? (leastTop === null && isWide);
  let values = shown.flatMap((line) => valuesOf(line, choice.xZoom)).filter(fits);
  if (isLog) values = values.filter((y) => y > 0).map(Math.log10);

  const [logButton, allButton] = figure.querySelectorAll("[data-choice]");
  if (logButton) {
    logButton.ariaPressed = isLog;
    allButton.ariaPressed = Boolean(choice.showsAll);
    allButton.hidden = !diverged.length;
    allButton.textContent = `${diverged.length} diverged`;
    allButton.title = diverged.map(({ label }) => label).join(", ");
  }
  const plot = figure.querySelector(".plot");
  const state = JSON.stringify([choice, shown]);
  if (plot.shownState === state) return;
  const isFirst = !plot.shownState;
  plot.shownState = state;
  const lastX = Math.max(...shown.map(({ points }) => points.at(-1)?.[0] ?? 0));
  const axis = { automargin: true, zeroline: false, minexponent: 4, ticklabelstandoff: 4 };
  const layout = {
    showlegend: false,
    hovermode: shown.length > MOST_IN_ONE_LABEL ? "closest" : "x unified",
    margin: { l: 30, r: 8, t: 6, b: 22 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: "system-ui, sans-serif", size: 11 },
    hoverlabel: { bgcolor: "#1d2128", font: { color: "#e3e7ee" } },
    xaxis: {
      ...axis,
      showgrid: false,
      spikethickness: -2,
      ticksuffix: xUnit,
      dtick: lastX <= 6 ? 1 : undefined,
      range: choice.xZoom?.slice(),
    },
    yaxis: {
      ...axis,
      type: isLog ? "log" : "linear",
      exponentformat: "e",
      minorloglabels: "complete",
      range: choice.yZoom?.slice() ?? padded(leastTop === null ? values : [0, leastTop, ...values]),
    },
  };
  const settings = { displayModeBar: false, responsive: true, doubleClick: false, showTips: false };
  Plotly.react(plot, shown.map((line) => traceOf(line, layout.hovermode)), layout, settings);
  if (isFirst) rememberZoom(figure, plot);
}

/** Plotly forgets a zoom when it is given new limits, as it is with each new point. */
function rememberZoom(figure, plot) {
  plot.on("plotly_doubleclick", () => choose(figure, { xZoom: undefined, yZoom: undefined }));
  plot.on("plotly_relayout", (changes) => {
    const moved = ["x", "y"].filter((name) => Object.keys(changes).some((key) => key.startsWith(`${name}axis.range`)));
    const zooms = moved.map((name) => [`${name}Zoom`, plot.layout[`${name}axis`].range.slice()]);
    if (zooms.length) choose(figure, Object.fromEntries(zooms));
  });
}

function valuesOf({ points }, [from, to] = [-Infinity, Infinity]) {
  return points.filter(([x, y]) => y !== null && from <= x && x <= to).map(([, y]) => y);
}

/** Returns the value above which a loss has diverged, as judged by the curves that have not. */
function ceilingOf(curves) {
  const begun = curves.filter(([first]) => first > 0);
  const lowestStart = Math.min(...begun.map(([first]) => first));
  const isSound = (curve) => curve[0] <= WIDE_RANGE * lowestStart && Math.max(...curve) <= DIVERGED * curve[0];
  const sound = begun.filter(isSound).flat();
  return sound.length ? DIVERGED * Math.max(...sound) : Infinity;
}

function padded(values) {
  if (!values.length) return undefined;
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const margin = (high - low) / 20 || Math.abs(high) / 10 || 1;
  return [low - margin, high + margin];
}

function traceOf({ label, colour, dash, points }, hovermode) {
  return {
    name: label.replace(/[&<>]/g, (letter) => `&#${letter.charCodeAt(0)};`), // Plotly reads tags
    x: points.map(([x]) => x),
    y: points.map(([, y]) => y),
    mode: points.length > MOST_DOTS ? "lines" : "lines+markers",
    line: { color: colour, width: 2, dash: dash ? dash.replace(" ", "px,") + "px" : "solid" },
    marker: { size: 5 },
    hovertemplate: `%{y:.6~g}${hovermode === "closest" ? " at %{x}" : ""} ${label && "%{fullData.name}"}<extra></extra>`,
  };
}

document.addEventListener("click", (event) => {
  const button = event.target.closest("[data-line], [data-choice]");
  if (!button) return;
  const { line, choice } = button.dataset;
  const figure = button.closest("figure");
  if (choice) choose(figure, { [choice]: button.ariaPressed !== "true", yZoom: undefined });
  else if (!hidden.delete(line)) hidden.add(line);
  drawCharts(document);
});
