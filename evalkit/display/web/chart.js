// Plotly figures. The library comes from the host with the first chart, once for the whole page.

import { fill, h } from "./dom.js";

const LOADING = Symbol.for("evalkit.plotly");

const rightEdge = (element) => element.getBoundingClientRect().right;

/**
 * A panel, and a function that draws a figure in it. `onClick` gets a point's customdata, `onZoom`
 * the ends of a dragged range, and `hint` says so in the header. `toolbar` adds plotly's own.
 */
export function chart(view, { onClick, onZoom, hint, toolbar } = {}) {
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
  const recolour = () => plot.layout && redraw();
  const theming = new MutationObserver(recolour);
  theming.observe(document.body, { attributeFilter: ["data-jp-theme-name", "data-theme"] });
  const dark = matchMedia("(prefers-color-scheme: dark)");
  dark.addEventListener("change", recolour);
  view.onLeave(() => {
    resizing.disconnect();
    theming.disconnect();
    dark.removeEventListener("change", recolour);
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
    window[LOADING] ??= Promise.resolve(view.loadPlotly()).catch((error) => {
      delete window[LOADING];
      throw error;
    });
    await window[LOADING];
    plotly = window.Plotly;
    // Under a finger, a drag must scroll the page.
    const byMouse = !matchMedia("(pointer: coarse)").matches && view.width() > 320;
    const dragmode = byMouse && (toolbar ? "zoom" : (layout.dragmode ?? false));
    const settings = { ...config, displayModeBar: toolbar && byMouse ? "hover" : false };
    redraw = async () => {
      if (!plot.isConnected) return;
      const { color, fontFamily: family } = getComputedStyle(plot);
      const look = {
        width: plot.clientWidth,
        dragmode,
        font: { color, family },
        margin: { ...layout.margin },
      };
      await plotly.react(plot, data, { ...layout, ...look }, settings);
      const legend = plot.querySelector(".legend")?.getBoundingClientRect().height ?? 0;
      const spare = layout.meta ? layout.meta.legend_pixels - legend - 8 : 0;
      plot.style.height = `${layout.height - Math.max(0, spare)}px`;
      if (spare > 0) {
        await plotly.relayout(plot, {
          height: layout.height - spare,
          "margin.b": layout.margin.b - spare,
        });
      }
      // The figures beside bars were planned for one width and font, and may need more room.
      const ends = [...plot.querySelectorAll(".textpoint")].map(rightEdge);
      const excess = Math.max(...ends) - rightEdge(plot);
      if (excess > 0) await plotly.relayout(plot, { "margin.r": layout.margin.r + 1.6 * excess });
    };
    const first = !plot.layout;
    await redraw();
    if (first && plot.layout) listen();
  }
  return { element, draw };
}
