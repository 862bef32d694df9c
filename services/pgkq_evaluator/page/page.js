// Whatever comes from the server is set as text, never as markup.
const $ = (id) => document.getElementById(id);
let shown = null; // the id of the episode on screen
let busy = false;

function takeToken() {
  if (location.hash) sessionStorage.token = decodeURIComponent(location.hash.slice(1));
  history.replaceState(null, "", location.pathname);
}

function api(path, options = {}) {
  const headers = { Authorization: `Bearer ${sessionStorage.token}`, "Content-Type": "application/json" };
  return fetch(`api/${path}`, { ...options, headers });
}

function show(id, message = "") {
  shown = id;
  $("film").hidden = !id;
  $("status").hidden = Boolean(id);
  $("status").textContent = message;
  if (!id) $("details").textContent = "";
  for (const button of $("keys").children) button.disabled = !id;
}

function buildKeys([low, high]) {
  const ratings = Array.from({ length: high - low + 1 }, (_, step) => low + step);
  $("keys").replaceChildren(...[...ratings, null].map((rating) => {
    const button = document.createElement("button");
    button.textContent = rating ?? "Skip";
    button.dataset.key = rating === 10 ? "x" : String(rating ?? "s");
    button.onclick = () => rate(rating);
    return button;
  }));
  $("help").textContent = `Press a digit from ${low} to ${Math.min(high, 9)}${high === 10 ? ", X for 10" : ""}, or S to skip.`;
}

async function refresh() {
  const response = await api("queue");
  $("login").hidden = response.status !== 401;
  if (!response.ok) return show(null, "Open the link that pgkq printed, or enter the token.");
  const queue = await response.json();
  $("rubric").textContent = queue.rubric;
  $("waiting").textContent = `${queue.waiting} waiting`;
  $("budget").textContent = queue.budget ? `${queue.paid} of ${queue.budget} in the budget used` : "";
  if (!$("keys").children.length) buildKeys(queue.scale);
  const episode = queue.episode;
  if (!episode) return show(null, "Nothing to rate yet. The next episode appears here by itself.");
  if (episode.id === shown) return;
  show(null, "Loading…");
  URL.revokeObjectURL($("film").src);
  $("film").src = URL.createObjectURL(await (await api(`film/${episode.id}`)).blob());
  await $("film").decode();
  const notes = Object.entries(episode.info).map(
    ([key, value]) => `\n${key}: ${typeof value === "string" ? value : JSON.stringify(value)}`);
  $("details").textContent = `${episode.steps} steps${notes.join("")}`;
  show(episode.id);
}

async function rate(rating) {
  const id = shown;
  if (!id) return;
  show(null, "Saving…");
  busy = true;
  const response = await api(`rating/${id}`, { method: "POST", body: JSON.stringify({ rating }) })
    .catch(() => null);
  const saved = rating === null ? "Skipped." : `Saved: ${rating}.`;
  const unsaved = response?.status === 409 ? "Someone else rated that one first." : "That was not saved. The episode will come again.";
  $("last").textContent = response?.ok ? saved : unsaved;
  busy = false;
}

addEventListener("hashchange", takeToken);
addEventListener("keydown", (event) => {
  if (event.repeat || event.ctrlKey || event.metaKey || event.altKey || event.target === $("token")) return;
  [...$("keys").children].find((button) => button.dataset.key === event.key.toLowerCase())?.click();
});
$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.token = $("token").value.trim();
};

takeToken();
for (;;) {
  if (!busy) await refresh().catch(() => show(null, "pgkq is not answering. Saved ratings are safe."));
  await new Promise((resolve) => setTimeout(resolve, 250));
}
