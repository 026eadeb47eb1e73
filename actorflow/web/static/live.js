// Keeps a page current by fetching it again, and sends its forms to the JSON API.
"use strict";

const live = document.getElementById("live");
const stale = document.getElementById("stale");
const notice = document.getElementById("notice");
const clock = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" });
let timer, noticeTimer, latest = 0;

function localise(root) {
  for (const time of root.querySelectorAll("time")) time.textContent = clock.format(new Date(time.dateTime));
}

// A row is known by its first link, so that focus stays on the same run when new ones push it down.
function identity(node) {
  return `${node.nodeName} ${node.id ?? ""} ${node.nodeName === "TR" ? node.querySelector("a")?.href : ""}`;
}

// Changes only what differs, which keeps focus, selection, typed text, scrolling and opened steps.
function update(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    value === null ? old.removeAttribute(name) : old.setAttribute(name, value);
  }
  const spare = Map.groupBy(old.childNodes, identity);
  const pairs = [...fresh.childNodes].map((child) => [spare.get(identity(child))?.shift(), child]);
  for (const nodes of spare.values()) nodes.forEach((node) => node.remove());
  let next = old.firstChild;
  for (const [kept, child] of pairs) {
    if (kept) update(kept, child);
    if (kept && kept === next) next = next.nextSibling;
    else old.insertBefore(kept ?? child, next);
  }
}

// Blank text between rows would be matched out of order, and moving a row takes the focus from it.
function tidy(root) {
  for (const parent of root.querySelectorAll("main, tbody, section, .timeline, .actions")) {
    for (const node of [...parent.childNodes]) if (node.nodeType === Node.TEXT_NODE && !node.data.trim()) node.remove();
  }
  localise(root);
}

async function refresh(isAsked) {
  const began = performance.now(), turn = ++latest;
  clearTimeout(timer);
  if (isAsked || (!document.hidden && live.ariaPressed === "true")) {
    try {
      const response = await fetch(location.href, { signal: AbortSignal.timeout(15000) });
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      if (turn !== latest) return;
      tidy(page);
      update(document.querySelector("main"), page.querySelector("main"));
      stale.textContent = "";
    } catch {
      stale.textContent = "No answer; this page may be out of date";
    }
  }
  // A page that is slow to make is asked for less often.
  if (turn === latest) timer = setTimeout(refresh, Math.min(Math.max(1000, 5 * (performance.now() - began)), 10000));
}

function tell(text) {
  notice.textContent = text;
  clearTimeout(noticeTimer);
  noticeTimer = setTimeout(() => (notice.textContent = ""), 6000 + 80 * text.length); // Long enough to read.
}

// What was typed as JSON is checked here but sent as typed, since JavaScript would round its large integers.
function asJson(field) {
  if (field.type === "checkbox") return String(field.checked);
  if (!("json" in field.dataset)) return JSON.stringify(field.value);
  const text = field.value.trim() || "null";
  try {
    JSON.parse(text);
  } catch (error) {
    throw new Error(`That is not JSON (${error.message}). Text needs quotes, as in "yes".`);
  }
  return text;
}

document.addEventListener("submit", async (event) => {
  const form = event.target, problem = form.querySelector(".problem");
  if (!form.dataset.post) return;
  event.preventDefault();
  if (form.ariaBusy) return; // A double click sends once.
  form.ariaBusy = "true";
  try {
    const fields = [...form.querySelectorAll("[name]")].map((field) => `"${field.name}": ${asJson(field)}`);
    const headers = { "Content-Type": "application/json" };
    const response = await fetch(form.dataset.post, { method: "POST", headers, body: `{${fields}}` });
    if (!response.ok) throw new Error((await response.json()).error.message);
    form.closest("dialog")?.close();
    tell(form.dataset.done);
    refresh(true);
  } catch (error) {
    problem ? (problem.textContent = error.message) : tell(error.message);
  } finally {
    form.ariaBusy = null;
  }
});

document.addEventListener("click", ({ target }) => {
  if (target === live) {
    live.ariaPressed = String(live.ariaPressed !== "true");
    live.textContent = live.ariaPressed === "true" ? "Live" : "Paused";
  } else if (target.dataset.opens) {
    const dialog = document.getElementById(target.dataset.opens), form = dialog.querySelector("form");
    form.reset();
    form.querySelector(".problem").textContent = "";
    if (target.dataset.topic) form.elements.topic.value = target.dataset.topic;
    dialog.showModal();
  } else if ("closes" in target.dataset) {
    target.closest("dialog").close();
  }
});

document.addEventListener("visibilitychange", () => refresh());
tidy(document);
timer = setTimeout(refresh, 1000);
