// Asks the server for answers, and stores them as they arrive. Each chat can be streaming one, open or not.

import { streamChat } from "./api.js";
import * as chats from "./chats.js";
import * as store from "./store.js";

const NUMERIC_SETTINGS = ["temperature", "top_p", "top_k", "repetition_penalty", "max_tokens", "seed"];
/** An answer that is streaming is stored this often. It is shown from the store, so a reload keeps all that was seen. */
const SAVE_EVERY_MS = 50;

/** The answers that this tab is streaming, by chat: the ids of the `question` and the `answer`, and an abort `controller`. */
export const generations = new Map();

/**
 * The body of the chat request for `question`. Earlier questions with no answer are left out: the server may have
 * refused them, and would again.
 */
function requestFor(question, settings) {
  const messages = settings.system ? [{ role: "system", content: settings.system }] : [];
  for (const turn of chats.turnsOf(question.chat)) {
    if (turn.question.id === question.id) break;
    if (!turn.answer) continue;
    messages.push({ role: "user", content: chats.contentOf(turn.question) }, { role: "assistant", content: turn.answer.content });
  }
  messages.push({ role: "user", content: chats.contentOf(question) });
  const numbers = NUMERIC_SETTINGS.filter((name) => settings[name]).map((name) => [name, Number(settings[name])]);
  const enable_thinking = { on: true, off: false }[settings.thinking];
  // Token ids put each token in a chunk of its own, which is how they are counted.
  return { model: settings.model, messages, enable_thinking, return_token_ids: true, ...Object.fromEntries(numbers) };
}

/** Adds each chunk to `answer`, and calls `onChunk`. */
async function receive(chunks, answer, onChunk) {
  let firstTokenTime = 0;
  for await (const { choices: [choice] } of chunks) {
    answer.content += choice?.delta.content ?? "";
    answer.reasoning += choice?.delta.reasoning_content ?? "";
    answer.ending = choice?.finish_reason ?? answer.ending;
    if (choice?.token_ids?.length) {
      answer.tokens += choice.token_ids.length;
      if (firstTokenTime) answer.rate = ((answer.tokens - 1) * 1000) / Math.max(1, performance.now() - firstTokenTime);
      firstTokenTime ||= performance.now();
    }
    onChunk();
  }
}

/**
 * Stores `changes`, and only then asks for an answer to `question`. That is stored beside any earlier answers, from its
 * first word on. Rejects if the server fails, but not if it is stopped.
 */
export async function answerQuestion(question, settings, changes = []) {
  const { chat } = question;
  const earlier = chats.turnsOf(chat).find((turn) => turn.question.id === question.id)?.answers ?? [];
  const answer = {
    id: chats.newId(),
    chat,
    position: chats.after(earlier, "position"),
    question: question.id,
    chosen: chats.after(earlier, "chosen"),
    content: "",
    reasoning: "",
    tokens: 0,
    ending: "unfinished",
  };
  const hasWords = () => Boolean(answer.content.trim() || answer.reasoning.trim());
  let timer = 0;
  function save() {
    timer = 0;
    // Another tab may have taken the question back while it had no answer.
    const withQuestion = store.get("answers", answer.id) ? [] : chats.questionChanges(question);
    return store.save([...withQuestion, store.put("answers", { ...answer })]);
  }

  const controller = new AbortController();
  generations.set(chat, { question: question.id, answer: answer.id, controller });
  let isComplete = false;
  try {
    await store.save(changes);
    await receive(streamChat(requestFor(question, settings), settings.key, controller.signal), answer, () => {
      if (hasWords()) timer ||= setTimeout(save, SAVE_EVERY_MS);
    });
    isComplete = true;
  } catch (error) {
    if (!controller.signal.aborted) throw error;
    answer.ending = "stopped";
  } finally {
    clearTimeout(timer);
    if (hasWords() || (isComplete && !earlier.length)) await save();
    generations.delete(chat);
  }
}
