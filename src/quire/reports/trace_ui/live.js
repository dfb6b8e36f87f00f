// Keeps the page up to date. It fetches the page again and changes only the nodes that differ, so
// the reader keeps their place, their selection and the details that they opened.

const keyOf = (node) => node.dataset?.key;

function updateAttributes(old, fresh) {
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
}

// Children are paired by their keys, and those with none by their order among nodes of their type.
function childrenByKey(parent) {
  const counts = new Map();
  return new Map([...parent.childNodes].map((node) => {
    const key = `${node.nodeName} ${keyOf(node)}`;
    counts.set(key, (counts.get(key) ?? 0) + 1);
    return [`${key} ${counts.get(key)}`, node];
  }));
}

function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType !== Node.ELEMENT_NODE) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  updateAttributes(old, fresh);
  const present = childrenByKey(old);
  const wanted = childrenByKey(fresh);
  for (const [key, node] of present) if (!wanted.has(key)) node.remove();
  let next = old.firstChild;
  for (const [key, node] of wanted) {
    const kept = present.get(key);
    if (kept) update(kept, node);
    if (kept && kept === next) next = next.nextSibling;
    else old.insertBefore(kept ?? node, next);
  }
}

// Moving a node ends a selection in it, and so the white space between tags must not be paired.
function dropBlanks(root) {
  for (const parent of [root, ...root.querySelectorAll("section, table, tbody, tr, td, details")]) {
    for (const node of [...parent.childNodes]) {
      if (node.nodeType === Node.TEXT_NODE && !node.data.trim()) node.remove();
    }
  }
  return root;
}

function show(html) {
  const fresh = new DOMParser().parseFromString(html, "text/html");
  const topOf = (row) => row.getBoundingClientRect().top;
  const rows = scrollY ? [...document.querySelectorAll("tr[data-key]")] : [];
  const anchor = rows.find((row) => topOf(row) >= 0);
  const before = anchor && topOf(anchor);
  update(dropBlanks(document.querySelector("main")), dropBlanks(fresh.querySelector("main")));
  if (anchor?.isConnected) scrollBy(0, topOf(anchor) - before);
  document.title = fresh.title;
}

async function poll(shown) {
  const notice = document.querySelector("#stale");
  const started = performance.now();
  try {
    if (!document.hidden) {
      const response = await fetch(location.href);
      const text = await response.text();
      if (response.ok && text !== shown) show((shown = text));
      notice.textContent = response.ok ? "" : `This page is not being updated. ${text}`;
    }
  } catch {
    notice.textContent = "This page is not being updated, as `quire trace ui` does not answer.";
  }
  // The slower an update is, the longer the pause, so that an open page takes little of a machine.
  const pause = 10 * (performance.now() - started);
  setTimeout(poll, Math.min(Math.max(pause, 900), 10000), shown);
}

setTimeout(poll, 900);
