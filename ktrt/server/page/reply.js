// Asks for the last turn's reply, and writes it into that turn as it comes.

import { chatChunks } from "./api.js";
import { imageUrl } from "./images.js";
import { settings } from "./settings.js";

const count = (number) => number.toLocaleString("en");
const tokens = (number) => `${count(number)} ${number === 1 ? "token" : "tokens"}`;
const rate = (perSecond) =>
  perSecond > 0 ? ` at ${perSecond.toFixed(perSecond < 100 ? 1 : 0)} tokens/s` : "";

export const isAnswered = (turn) => Boolean(turn.reply || turn.reasoning);

async function question(turns) {
  const urls = await Promise.all(turns.flatMap((turn) => turn.images).map(imageUrl));
  const images = urls.filter(Boolean).map((url) => ({ type: "image_url", image_url: { url } }));
  const text = turns.map((turn) => turn.text).join("\n\n");
  return { role: "user", content: images.length ? [...images, { type: "text", text }] : text };
}

async function messages(turns, system) {
  const all = system ? [{ role: "system", content: system }] : [];
  // Many templates need the roles to alternate, so an unanswered question joins the next one.
  let waiting = [];
  for (const turn of turns.slice(0, -1)) {
    if (isAnswered(turn)) {
      const answer = {
        role: "assistant",
        content: turn.reply,
        reasoning_content: turn.reasoning || undefined,
      };
      all.push(await question([...waiting, turn]), answer);
      waiting = [];
    } else if (turn.state !== "refused") {
      waiting.push(turn);
    }
  }
  return [...all, await question([...waiting, turns.at(-1)])];
}

function figures({ usage, timings }) {
  if (!timings) return tokens(usage.completion_tokens);
  const cached = timings.cache_n ? `, ${count(timings.cache_n)} cached` : "";
  const prompt = `${tokens(timings.prompt_n)}${rate(timings.prompt_per_second)}${cached}`;
  return `${tokens(timings.predicted_n)}${rate(timings.predicted_per_second)} · prompt: ${prompt}`;
}

function duration(seconds) {
  return seconds < 90 ? `${Math.ceil(seconds)} s` : `${Math.round(seconds / 60)} min`;
}

function progress({ total, cache, processed, time_ms: ms }) {
  const left =
    processed > cache && processed < total ? ((total - processed) / (processed - cache)) * ms : 0;
  const estimate = left >= 1000 ? `, about ${duration(left / 1000)} left` : "";
  return {
    text: `Reading the prompt: ${count(processed)} of ${tokens(total)}${estimate}`,
    done: processed / total,
  };
}

// `onChange` gets what the model is doing until its first words, and then null.
export async function receive(turns, signal, onChange) {
  const turn = turns.at(-1);
  const { system, temperature } = settings();
  const request = {
    messages: await messages(turns, system),
    temperature,
    stream: true,
    return_progress: true,
    stream_options: { include_usage: true },
  };
  // An earlier attempt's text stays until there is some to replace it.
  const fresh = { reply: "", reasoning: "" };
  let finish, timed;
  for await (const chunk of chatChunks(request, signal)) {
    signal.throwIfAborted();
    const { delta, finish_reason: reason } = chunk.choices?.[0] ?? {};
    finish ??= reason;
    timed ||= chunk.timings;
    if (chunk.timings || (chunk.usage && !timed)) turn.figures = figures(chunk);
    if (delta?.content || delta?.reasoning_content) {
      fresh.reply += delta.content ?? "";
      fresh.reasoning += delta.reasoning_content ?? "";
      Object.assign(turn, fresh);
      onChange(null);
    } else if (chunk.prompt_progress?.processed && !isAnswered(fresh)) {
      onChange(progress(chunk.prompt_progress));
    }
  }
  if (finish === "length")
    throw new Error("The reply reached the limit of its length, or filled the context.");
  if (!fresh.reply.trim()) throw new Error("The model ended without an answer.");
}
