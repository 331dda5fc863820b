// Tools that run in the page.

const MAX_RESULT_CHARS = 4000; // the chat model is given no more
const FAILED = "It failed. It may still have taken effect.";

// Throw it in a tool to tell the model what went wrong. No other error's text leaves the page.
export class ToolError extends Error {
  name = "ToolError";
}

// The server refuses half of a surrogate pair.
const clipped = (text) => text.slice(0, MAX_RESULT_CHARS).replace(/\p{Surrogate}/gu, "");

// Gives the fields of a `tool_result`, whatever the tool does.
export async function runTool(tools, call) {
  try {
    const result = await tools.find(({ name }) => name === call.name).run(JSON.parse(call.arguments));
    return { id: call.id, result: clipped(typeof result === "string" ? result : (JSON.stringify(result) ?? "")) };
  } catch (error) {
    if (error instanceof ToolError) return { id: call.id, error: clipped(error.message) };
    console.error(`The tool ${call.name} failed.`, error);
    return { id: call.id, error: FAILED };
  }
}
