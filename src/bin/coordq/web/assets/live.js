// Keeps the figures up to date. The pages also work without this script.
"use strict";

const EVERY_MS = 2000;
const live = document.getElementById("live");
// A page that was loaded during an outage is reloaded in full once the outage is over.
const isWaiting = live.querySelector('[data-status="503"]') !== null;
const source = isWaiting ? location.href : live.dataset.source;

// Changes only what differs, so that focus, selected text and scrolling stay.
function morph(old, fresh) {
  const [olds, freshes] = [[...old.childNodes], [...fresh.childNodes]];
  olds.slice(freshes.length).forEach((node) => node.remove());
  freshes.forEach((node, index) => {
    const was = olds[index];
    if (!was) return old.append(node);
    if (was.isEqualNode(node)) return;
    if (was.nodeName !== node.nodeName || node.nodeType !== Node.ELEMENT_NODE) return was.replaceWith(node);
    // Replace buttons and changed links, so that they lose focus and the next key press cannot trigger a different
    // action.
    if (was.nodeName === "BUTTON" || was.getAttribute("href") !== node.getAttribute("href")) return was.replaceWith(node);
    was.getAttributeNames().filter((name) => name !== "open" && !node.hasAttribute(name)).forEach((name) => was.removeAttribute(name));
    node.getAttributeNames().forEach((name) => was.setAttribute(name, node.getAttribute(name)));
    morph(was, node);
  });
}

async function refresh() {
  let response, fresh;
  try {
    // If the page's URL has a login, `fetch` refuses a relative URL, so remove the login.
    const url = new URL(source, location.href);
    [url.username, url.password] = ["", ""];
    // Asking for HTML gets the login page after a restart, rather than a password dialog.
    response = await fetch(url, { headers: { Accept: "text/html" }, signal: AbortSignal.timeout(8000) });
    fresh = new DOMParser().parseFromString(await response.text(), "text/html").getElementById("live");
  } catch {}
  if (isWaiting && (response?.status === 405 || (response?.ok && !fresh))) return location.assign(".");
  if (isWaiting && response?.ok) return location.reload();
  if (fresh) morph(live, fresh);
  document.getElementById("offline").hidden = Boolean(fresh);
  live.hidden = !fresh;
  document.getElementById("still").hidden = !(fresh && response.ok);
}

async function keepUpToDate() {
  for (;;) {
    await new Promise((resume) => {
      setTimeout(resume, EVERY_MS);
      document.onvisibilitychange = resume;
    });
    if (!document.hidden) await refresh();
  }
}

if (source) keepUpToDate();

document.getElementById("tick-all")?.addEventListener("change", ({ target }) => {
  document.querySelectorAll('input[type="checkbox"][name="id"]').forEach((box) => (box.checked = target.checked));
});

// Remove an action's outcome from the URL, so that reloading does not show it again.
const address = new URL(location.href);
if (address.searchParams.has("did")) {
  ["did", "changed", "unchanged"].forEach((name) => address.searchParams.delete(name));
  history.replaceState(null, "", address.search);
}
