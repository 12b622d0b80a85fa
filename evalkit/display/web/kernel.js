// Requests to the kernel. The page sends {id, view, action, state, args}; the kernel answers
// {id, result} or {id, error}.

/** A function that sends one request and resolves to its result. */
export function connect(model) {
  const waiting = new Map();
  // One explorer may be shown in several outputs, and each of them sees every reply.
  const prefix = Math.random().toString(36).slice(2);
  let sent = 0;

  model.on("msg:custom", (reply, buffers) => {
    const request = waiting.get(reply.id);
    if (!request) return;
    waiting.delete(reply.id);
    if (reply.error) request.reject(new Error(reply.error));
    else request.resolve(buffers?.[0] ?? reply.result);
  });

  return (message) =>
    new Promise((resolve, reject) => {
      const id = `${prefix}-${sent++}`;
      waiting.set(id, { resolve, reject });
      model.send({ id, ...structuredClone(message) });
    });
}

/**
 * A function that loads and then draws. Calls made while it loads are merged into one, and only
 * the last answer is drawn, so fast clicking neither queues queries nor shows a stale page.
 */
export function latest(load, draw) {
  let loading = false;
  let outdated = false;
  return async () => {
    outdated = true;
    if (loading) return;
    loading = true;
    let outcome;
    while (outdated) {
      outdated = false;
      [outcome] = await Promise.allSettled([load()]);
    }
    loading = false;
    if (outcome.status === "rejected") throw outcome.reason;
    await draw(outcome.value);
  };
}
