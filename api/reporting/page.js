// A chart is drawn when it is first shown: a model may have hundreds of kernels.
function drawShown() {
  const style = getComputedStyle(document.body);
  const font = { color: style.color, family: style.fontFamily, size: 12 };
  for (const chart of document.querySelectorAll(".chart")) {
    if (chart.closest("details:not([open]), [hidden]") || chart.drawnIn === font.color) continue;
    chart.figure ??= JSON.parse(chart.firstElementChild.textContent);
    chart.drawnIn = font.color;
    const layout = { ...chart.figure.layout, font, hovermode: "closest" };
    Plotly.react(chart, chart.figure.data, layout, { responsive: true, displayModeBar: false });
  }
}

function filterKernels({ target: input }) {
  const wanted = input.value.toLowerCase();
  for (const kernel of input.parentElement.querySelectorAll(".kernel")) {
    const names = [...kernel.querySelectorAll(".name, .layers")].map((part) => part.textContent);
    kernel.hidden = !names.join(" ").toLowerCase().includes(wanted);
  }
  drawShown();
}

document.addEventListener("toggle", drawShown, true);
document.addEventListener("input", filterKernels);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawShown);
drawShown();
