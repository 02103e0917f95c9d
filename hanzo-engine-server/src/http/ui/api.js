// The page's calls to the server. Errors have messages that can be shown to the user.

async function call(path, key, options = {}) {
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const response = await fetch(`../${path}`, { ...options, headers }).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401) throw new Error("This server needs its API key. Enter it in Settings.");
  const body = await response.json().catch(() => null);
  throw new Error(body?.error?.message ?? `The server answered ${response.status}.`);
}

export async function listModels(key) {
  return (await (await call("v1/models", key)).json()).data;
}

/** The HTML for a Markdown text. */
export async function renderMarkdown(text) {
  return (await call("ui/markdown", "", { method: "POST", body: text })).text();
}

/** What is said in a recording. */
export async function transcribe(file, model, key) {
  const body = new FormData();
  body.append("model", model);
  body.append("file", file);
  return (await (await call("v1/audio/transcriptions", key, { method: "POST", body })).json()).text;
}

/** Sends a chat request, and yields each chunk of its server-sent events. */
export async function* streamChat(request, key, signal) {
  const body = JSON.stringify({ ...request, stream: true, stream_options: { include_usage: true } });
  const response = await call("v1/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  // A broken connection is treated as one that closed early, so both give the error at the end.
  const next = () => reader.read().catch(() => ({ done: true }));
  let partialLine = "";
  for (let read = await next(); !read.done; read = await next()) {
    const lines = (partialLine + read.value).split("\n");
    partialLine = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection was lost.");
}
