// The paginated item table. It decompresses only the answers that it displays or searches.

const PAGE_SIZE = 20;
const byId = (id) => document.getElementById(id);
const formatScore = (score) => (Number.isNaN(score) ? "–" : String(+score.toPrecision(3)));

function appendElement(parent, name, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(name), { textContent: text, className }));
}

function decompress(compressed) {
  const text = atob(compressed);
  const bytes = new Uint8Array(text.length);
  for (let offset = 0; offset < text.length; offset++) bytes[offset] = text.charCodeAt(offset);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate")));
}

async function loadTask(items, { curves }) {
  const decompressed = items.scores.map(async (compressed) => new Float32Array(await decompress(compressed).arrayBuffer()));
  const [questions, ...scores] = await Promise.all([decompress(items.questions).json(), ...decompressed]);
  const { bounds, higherIsBetter } = curves[0];
  const finite = (values) => [...values].filter(Number.isFinite);
  const [low, high] = bounds && !bounds.includes(null) ? bounds : getExtent([...finite(scores[0]), ...finite(scores.at(-1))]);
  return { ...items, questions, scores, sign: higherIsBetter ? 1 : -1, normalize: higherIsBetter ? createScale(low, high, 0, 1) : createScale(low, high, 1, 0) };
}

// Loads the answers of `items` at one step, and returns a function from an item index to its samples.
async function loadAnswers(task, stepIndex, items) {
  const blocks = new Map([...new Set(items.map((item) => Math.floor(item / task.block)))].map((block) => [block, null]));
  for (const block of blocks.keys()) blocks.set(block, task.answers[stepIndex][block] ? await decompress(task.answers[stepIndex][block]).json() : []);
  return (item) => toSamples(task.questions[item], blocks.get(Math.floor(item / task.block))[item % task.block]);
}

// Converts an answer to a list of [text, passed].
function toSamples(question, answer) {
  if (answer === undefined) return [["(omitted to limit the page size)"]];
  if (answer === null) return [["(no single choice)"]];
  if (Array.isArray(answer)) return answer[0].map((text, index) => [text, answer[1][index]]);
  const text = question.choices[answer];
  return text === undefined ? [[String(answer)]] : [[text, question.expected ? text === question.expected : undefined]];
}

async function selectItems(task, stepIndex) {
  const [type, show, search] = [byId("type").value, byId("show").value, byId("search").value.toLowerCase()];
  const getSignedScore = (item, index = stepIndex) => task.sign * task.scores[index]?.[item];
  const predicate = {
    won: (item) => getSignedScore(item) > getSignedScore(item, stepIndex - 1),
    lost: (item) => getSignedScore(item) < getSignedScore(item, stepIndex - 1),
    forgotten: (item) => task.steps.some((_, index) => index < stepIndex && getSignedScore(item, index) > getSignedScore(item)),
  }[show];
  let items = [...task.questions.keys()].filter((item) => (!type || task.questions[item].type === type) && (!predicate || predicate(item)));
  if (search) {
    const answer = await loadAnswers(task, stepIndex, items);
    const texts = (item) => [task.questions[item].prompt, task.questions[item].expected, ...answer(item).map(([text]) => text)];
    items = items.filter((item) => texts(item).some((text) => text.toLowerCase().includes(search)));
  }
  const order = { worst: 1, best: -1 }[show];
  if (!order) return items;
  const sumOverSteps = (item) => task.steps.reduce((sum, _, index) => sum + (getSignedScore(item, index) || 0), 0);
  const ranked = items.map((item) => [item, Number.isNaN(getSignedScore(item)) ? Number.MAX_VALUE : order * getSignedScore(item), order * sumOverSteps(item)]);
  return ranked.sort((first, second) => first[1] - second[1] || first[2] - second[2]).map(([item]) => item);
}

function appendSamples(parent, answer) {
  for (const [text, passed] of answer) appendElement(parent, "div", text, passed === undefined ? "sample" : passed ? "sample passed" : "sample failed");
}

// Shows at most two samples, passing ones first.
function appendSampleSummary(parent, answer) {
  if (answer.length <= 2) return appendSamples(parent, answer);
  const passing = answer.filter(([, passed]) => passed);
  appendSamples(parent, [...passing, ...answer.filter(([, passed]) => !passed)].slice(0, 2));
  appendElement(parent, "div", answer[0][1] === undefined ? `${answer.length} samples` : `${passing.length} of ${answer.length} samples pass`, "muted");
}

function drawScoreHeatmap(cell, task, item) {
  const canvas = Object.assign(appendElement(cell, "canvas"), { width: task.steps.length, height: 1 });
  const context = canvas.getContext("2d");
  task.scores.forEach((scores, stepIndex) => {
    if (!Number.isFinite(scores[item])) return;
    context.fillStyle = `rgb(37 99 235 / ${0.1 + 0.9 * clamp(task.normalize(scores[item]), 0, 1)})`;
    context.fillRect(stepIndex, 0, 1, 1);
  });
}

function buildItemRow(task, stepIndex, item, answer) {
  const { prompt, expected, type } = task.questions[item];
  const row = Object.assign(document.createElement("tr"), { className: "item", tabIndex: 0 });
  const cell = () => appendElement(appendElement(row, "td"), "div");
  const promptCell = cell();
  if (type) appendElement(promptCell, "span", type, "badge kind");
  appendElement(promptCell, "span", prompt);
  appendSampleSummary(cell(), answer);
  appendElement(cell(), "span", expected, "muted");
  drawScoreHeatmap(appendElement(row, "td"), task, item);
  appendElement(row, "td", formatScore(task.scores[stepIndex][item] ?? NaN), "number");
  row.onclick = () => toggleAnswers(row, task, item);
  row.onkeydown = (event) => event.key === "Enter" && row.click();
  return row;
}

async function toggleAnswers(row, task, item) {
  if (row.nextElementSibling?.className === "answers") return row.nextElementSibling.remove();
  const container = Object.assign(document.createElement("tr"), { className: "answers" });
  row.after(container);
  const table = appendElement(appendElement(Object.assign(appendElement(container, "td"), { colSpan: 5 }), "div"), "table");
  const appendRow = (label, score, answer) => {
    const cells = appendElement(table, "tr");
    appendElement(cells, "td", label);
    appendElement(cells, "td", score);
    appendSamples(appendElement(cells, "td"), answer);
  };
  const { choices } = task.questions[item];
  if (choices.length) appendRow("choices", "", choices.map((choice) => [choice]));
  for (const { first, last, score, answer } of await loadAnswerSpans(task, item)) {
    appendRow(first === last ? `step ${formatNumber(first)}` : `steps ${formatNumber(first)} to ${formatNumber(last)}`, score, answer);
  }
}

// Loads an item's answer at every step, merging consecutive steps with the same answer.
async function loadAnswerSpans(task, item) {
  const answers = await Promise.all(task.steps.map(async (_, stepIndex) => (await loadAnswers(task, stepIndex, [item]))(item)));
  const spans = [];
  task.steps.forEach((step, stepIndex) => {
    const [score, answer, before] = [formatScore(task.scores[stepIndex][item] ?? NaN), answers[stepIndex], spans.at(-1)];
    if (before?.score === score && JSON.stringify(before.answer) === JSON.stringify(answer)) before.last = step;
    else spans.push({ first: step, last: step, score, answer });
  });
  return spans;
}

function initItemTable(histories) {
  let [task, page, latestRequestId] = [null, 0, 0];

  async function refresh(requestedPage) {
    const [requestId, currentTask, stepIndex] = [++latestRequestId, task, +byId("step").value];
    byId("step-label").value = `step ${formatNumber(currentTask.steps[stepIndex])}`;
    const items = await selectItems(currentTask, stepIndex);
    requestedPage = clamp(requestedPage, 0, Math.max(Math.ceil(items.length / PAGE_SIZE) - 1, 0));
    const visible = items.slice(requestedPage * PAGE_SIZE, (requestedPage + 1) * PAGE_SIZE);
    const answer = await loadAnswers(currentTask, stepIndex, visible);
    if (requestId !== latestRequestId) return; // A newer request has superseded this one.
    page = requestedPage;
    byId("rows").replaceChildren(...visible.map((item) => buildItemRow(currentTask, stepIndex, item, answer(item))));
    const bare = visible.length > 0 && visible.every((item) => !answer(item).length && !currentTask.questions[item].expected);
    byId("rows").parentNode.classList.toggle("bare", bare);
    const start = page * PAGE_SIZE;
    byId("count").textContent = items.length ? `${formatNumber(start + 1)} to ${formatNumber(start + visible.length)} of ${formatNumber(items.length)} items.` : "No item matches.";
    byId("previous").disabled = page === 0;
    byId("next").disabled = start + PAGE_SIZE >= items.length;
  }

  async function selectTask() {
    const choice = byId("task").value;
    const loaded = await loadTask(JSON.parse(byId(`items-${choice}`).textContent), histories[choice]);
    if (choice !== byId("task").value) return;
    task = loaded;
    const types = [...new Set(task.questions.map((question) => question.type))].filter(Boolean).sort();
    byId("type").replaceChildren(new Option("all types", ""), ...types.map((type) => new Option(type, type)));
    Object.assign(byId("step"), { max: task.steps.length - 1, value: task.steps.length - 1 });
    await refresh(0);
  }

  byId("task").onchange = selectTask;
  for (const id of ["type", "show", "search", "step"]) byId(id).oninput = () => task && refresh(id === "step" ? page : 0);
  byId("previous").onclick = () => refresh(page - 1);
  byId("next").onclick = () => refresh(page + 1);
  selectTask();
}
