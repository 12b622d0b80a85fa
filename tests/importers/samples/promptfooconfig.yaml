description: Capitals
prompts: ["Capital of {{country}}?"]
providers:
  - {id: "file://provider.js", label: small, config: {model: small}}
  - {id: "file://provider.js", label: large, config: {model: large}}
defaultTest:
  options: {provider: {id: "file://provider.js", config: {model: judge}}}
tests:
  - {vars: {country: France}, assert: [{type: equals, value: Paris}, {type: llm-rubric, value: Is brief}]}
  - {description: Japan, vars: {country: Japan}, assert: [{type: equals, value: Tokyo}]}
  - {vars: {country: Peru}, assert: [{type: equals, value: Lima}]}
