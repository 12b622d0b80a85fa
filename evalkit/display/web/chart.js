// Plotly figures. The library comes from the kernel with the first chart, once for the whole page.

import { fill, h } from "./dom.js";

const LOADING = Symbol.for("evalkit.plotly");

const rightEdge = (element) => element.getBoundingClientRect().right;

async function loadPlotly(ask) {
  const bytes = await ask("plotly");
  const url = URL.createObjectURL(new Blob([bytes], { type: "text/javascript" }));
  await import(url);
  URL.revokeObjectURL(url);
  return window.Plotly;
}

/**
 * A panel, and a function that draws a figure in it. `onClick` gets a point's customdata, `onZoom`
 * the ends of a dragged range, and `hint` says so in the header.
 */
export function chart(view, { onClick, onZoom, hint } = {}) {
  const header = h("h3.ex-chart-header");
  const plot = h(".ex-chart", { "data-clickable": Boolean(onClick) });
  const element = h("section.ex-panel", { hidden: true }, header, h(".ex-plot", plot));
  let plotly;
  let redraw;

  const resizing = new ResizeObserver(([{ contentRect }]) => {
    if (plot.layout && contentRect.width && plot.clientWidth !== plot.layout.width) redraw();
  });
  resizing.observe(plot);
  // Plotly takes colours as values, so a change of theme must draw the figure again.
  const theming = new MutationObserver(() => plot.layout && redraw());
  theming.observe(document.body, { attributeFilter: ["data-jp-theme-name"] });
  view.onLeave(() => {
    resizing.disconnect();
    theming.disconnect();
    plotly?.purge(plot);
  });

  function listen() {
    plot.on("plotly_click", ({ points: [{ customdata }] }) => {
      if (onClick && customdata) view.guard(onClick)(customdata);
    });
    plot.on("plotly_relayout", ({ "xaxis.range[0]": from, "xaxis.range[1]": to }) => {
      if (from) onZoom?.(from, to);
    });
  }

  async function draw({ title, note, data, layout, config }, aside = h("small", hint)) {
    fill(header, h("span", title), aside, h("small", note));
    element.hidden = false;
    plot.style.height = `${layout.height}px`;
    window[LOADING] ??= loadPlotly(view.askExplorer).catch((error) => {
      delete window[LOADING];
      throw error;
    });
    plotly = await window[LOADING];
    redraw = async () => {
      const { color, fontFamily: family } = getComputedStyle(plot);
      const look = {
        width: plot.clientWidth,
        font: { color, family },
        margin: { ...layout.margin },
      };
      await plotly.react(plot, data, { dragmode: false, ...layout, ...look }, config);
      // The figures beside bars were planned for one width and font, and may need more room.
      const ends = [...plot.querySelectorAll(".textpoint")].map(rightEdge);
      const excess = Math.max(...ends) - rightEdge(plot);
      if (excess > 0) await plotly.relayout(plot, { "margin.r": layout.margin.r + 1.6 * excess });
    };
    const first = !plot.layout;
    await redraw();
    if (first) listen();
  }
  return { element, draw };
}
