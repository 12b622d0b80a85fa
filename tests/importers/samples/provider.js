module.exports = class {
  constructor(o) { this.config = o.config || {}; }
  id() { return "demo:" + this.config.model }
  async callApi(prompt) {
    if (prompt.includes("Peru")) return { error: "the server is down" };
    if (this.config.model === "judge") return { output: '{"pass": true, "score": 0.8, "reason": "Fine."}', tokenUsage: { prompt: 100, completion: 10, total: 110 } };
    return { output: this.config.model === "small" ? "Paris" : prompt.includes("Japan") ? "Tokyo" : "Paris", tokenUsage: { prompt: 12, completion: 3, total: 15 }, cost: 0.001 };
  }
};
