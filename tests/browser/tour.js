// Takes the client through all that it does, in any browser, and returns what it saw. The manual's `paint` is put before it.

async function tour(url) {
  const seen = { answers: [], tools: [], states: new Set() };
  let secrets = 0;
  const key = async () => (secrets++, (await fetch("/secret", { method: "POST" })).text());
  const crash = { name: "crash", run: async () => { throw new Error("A password"); } };

  const sockets = [];
  window.WebSocket = class extends WebSocket {
    constructor(...given) {
      sockets.push(super(...given));
    }
  };

  const call = new Call({ url, key, microphone: false, tools: [paint, crash] });
  const next = (type, wanted = () => true, of = call) => new Promise((resolve, reject) => {
    of.on(type, (event) => wanted(event) && resolve(event));
    of.on("ended", ({ error }) => reject(error));
  });
  const answer = async () => (await next("transcript", ({ role }) => role === "agent")).text;
  call.on("state", ({ state }) => seen.states.add(state));
  call.on("tool", ({ name, result, error }) => seen.tools.push([name, result, error]));

  call.hold(false);
  call.start();
  const early = call.press(7);
  seen.answers.push(await answer());
  for (const text of ["teal", "plaid", "crash"]) {
    call.sendText(text);
    if (text === "plaid") sockets.at(-1).close(4000);
    seen.answers.push(await answer());
  }

  call.sendText("long");
  const { turn_id: long } = await next("turn", ({ kind }) => kind === "agent_started");
  await next("sound", ({ turn_id: id, played_ms: ms, levels }) => id === long && ms > 400 && levels.agent > 0.05);
  call.interrupt();
  seen.wordsHeard = (await answer()).split(" ").length;
  await next("sound", ({ levels }) => levels.agent === 0);

  const ended = next("ended");
  call.hangUp();
  await call.closed;
  const refused = new Call({ url, key: "ek_1wrong", microphone: false });
  refused.start();
  const { error } = await next("ended", undefined, refused);
  const delivered = [await early, await call.sendText("Too late")];
  const background = document.body.style.background;
  return { ...seen, states: [...seen.states], by: (await ended).by, refusal: error.code, delivered, secrets, background };
}
