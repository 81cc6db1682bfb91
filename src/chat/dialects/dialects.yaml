# The built-in dialects. A file for --tool-parser-plugin has the same form, and may use these formats by name.
# docs/dialect-files.md explains the keys.

formats:
  json_object: {separator: "\n"}
  json_array: {separator: ", "}
  hermes: {like: json_object, open: "<tool_call>\n", close: "\n</tool_call>"}
  hermes_near_miss: {like: hermes, confidence: near_miss}
  hermes_without_opener: {like: json_object, close: "</tool_call>", confidence: near_miss, place: line_start}
  llama_json: {separator: "; ", arguments_key: parameters}
  python: {syntax: python, separator: ", "}
  python_list: {like: python, section_open: "[", section_close: "]", confidence: ambiguous, place: answer_start}
  gemma_near_miss: {syntax: gemma, close: "<tool_call|>", confidence: near_miss}
  qwen_function:
    syntax: tagged
    open: "<tool_call>\n<function="
    name_close: ">\n"
    close: "\n</tool_call>"
    separator: "\n"
    tags:
      key_open: "<parameter="
      key_close: ">\n"
      value_close: "\n</parameter>\n"
      end: "</function>"
      trims_line_feeds: true
      closer_may_be_data: true
      python_literals: true
  bare_qwen_function: {like: qwen_function, open: "<function=", confidence: near_miss}
  # Qwen's tags around JSON. Llama 3.1 can be asked to write it.
  function_with_json:
    {syntax: named_json, open: "<function=", name_close: ">", close: "</function>", confidence: near_miss}
  wrapped_function_with_json: {like: function_with_json, open: "<tool_call>\n<function="}
  glm:
    syntax: tagged
    open: "<tool_call>"
    tags: {key_open: "<arg_key>", key_close: "</arg_key><arg_value>", value_close: "</arg_value>", end: "</tool_call>"}
  glm_lines:
    like: glm
    name_close: "\n"
    separator: "\n"
    tags: {key_close: "</arg_key>\n<arg_value>", value_close: "</arg_value>\n"}
  invoke:
    syntax: tagged
    open: '<invoke name="'
    name_close: "\">\n"
    separator: "\n"
    tags: {key_open: '<parameter name="', key_close: '">', value_close: "</parameter>\n", end: "</invoke>"}
  dsml:
    like: invoke
    open: '<｜DSML｜invoke name="'
    tags:
      key_open: '<｜DSML｜parameter name="'
      key_close: '" string="true">'
      json_key_close: '" string="false">'
      value_close: "</｜DSML｜parameter>\n"
      end: "</｜DSML｜invoke>"
  spaced_dsml:
    like: dsml
    open: '<｜DSML｜ invoke name="'
    tags: {key_open: '<｜DSML｜ parameter name="', value_close: "</｜DSML｜ parameter>\n", end: "</｜DSML｜ invoke>"}
  deepseek: {syntax: named_json, section_open: "<｜tool▁calls▁begin｜>", section_close: "<｜tool▁calls▁end｜>"}
  step3:
    syntax: tagged
    section_open: "<｜tool_calls_begin｜>"
    name_close: "\">\n"
    close: "<｜tool_call_end｜>"
    section_close: "<｜tool_calls_end｜>"
    tags:
      key_open: '<steptml:parameter name="'
      key_close: '">'
      value_close: "</steptml:parameter>\n"
      end: "</steptml:invoke>"

# In detection order: the first whose template_markers a chat template has is chosen.
dialects:
  - name: gemma4
    reasoning_parsers: [gemma4]
    model_types: [gemma4, gemma4_text, gemma4_unified, gemma4_unified_text]
    template_markers: [["<|tool_call>"]]
    reasoning: {open: "<|channel>", close: "<channel|>", label: thought, before_close: "\n"}
    call_formats:
      - {syntax: gemma, open: "<|tool_call>call:", close: "<tool_call|>"}
      - {like: gemma_near_miss, open: "<|tool_call>"}
      - {like: hermes_near_miss, open: "<|tool_call>", close: "<tool_call|>"}
      - {like: gemma_near_miss, open: "<tool_call:", close: ">"}
      - {like: gemma_near_miss, open: "<tool_call>call:", close: "</tool_call>"}
      - {like: gemma_near_miss, open: "call:", place: line_start}
      - gemma_near_miss
      - hermes_near_miss
    stops: ["<turn|>", "<|tool_response>", "<eos>"]
    ignored_tokens: ['<|"|>', "<tool_response|>", "<|think|>"]
    calls_end_reasoning: true

  - name: functiongemma
    template_markers: [["<start_function_call>"]]
    call_formats:
      - {syntax: gemma, open: "<start_function_call>call:", close: "<end_function_call>", quote: "<escape>"}
    stops: ["<end_of_turn>", "<start_function_response>", "<eos>"]

  - name: minicpm5
    template_markers: [["<function name=", "<param name="]]
    reasoning: {open: "<think>", close: "</think>", before_close: "\n", after_close: "\n\n"}
    call_formats:
      - syntax: tagged
        open: '<function name="'
        name_close: '">'
        separator: "\n"
        tags:
          {key_open: '<param name="', key_close: '">', value_close: "</param>", end: "</function>",
           python_literals: true, cdata: true}
    stops: ["<|im_end|>"]

  # Harmony has its own parser and grammar, and so lists no call formats.
  - name: harmony
    aliases: [openai]
    reasoning_parsers: [openai_gptoss]
    model_types: [gpt_oss]
    template_markers: [["<|channel|>", "<|message|>"]]
    reasoning: {open: "<|channel|>analysis<|message|>", close: "<|end|>"}
    stops: ["<|return|>", "<|call|>"]
    ignored_tokens: ["<|start|>", "<|constrain|>"]
    one_call: true

  - name: muse_glimmer
    reasoning_parsers: [muse_glimmer]
    model_types: [muse_glimmer, muse_glimmer_text]
    template_markers: [["<atem:function_calls>"]]
    reasoning: {open: "to=self<|message|>", close: "<|eom|>"}
    recipients: {open: "to=", close: "<|message|>", user: user, next_message: "<|start|>assistant"}
    call_formats:
      - like: invoke
        section_open: "<atem:function_calls>\n"
        open: '<atem:invoke name="'
        section_close: "\n</atem:function_calls>"
        tags: {key_open: '<atem:parameter name="', value_close: "</atem:parameter>\n", end: "</atem:invoke>"}
    stops: ["<|eot|>"]

  - name: seed_oss
    reasoning_parsers: [seed_oss]
    model_types: [seed_oss]
    template_markers: [["<seed:tool_call>"]]
    reasoning: {open: "<seed:think>", close: "</seed:think>"}
    call_formats:
      - like: qwen_function
        open: "<seed:tool_call>\n<function="
        close: "\n</seed:tool_call>"
        tags: {key_close: ">", value_close: "</parameter>\n", closer_may_be_data: false}
    stops: ["<seed:eos>"]

  - name: zaya
    aliases: [zaya_xml]
    reasoning_parsers: [zaya]
    template_markers: [["<zyphra_tool_call>"]]
    reasoning: &think {open: "<think>", close: "</think>", before_close: "\n", after_close: "\n\n"}
    call_formats: [{like: qwen_function, open: "<zyphra_tool_call>\n<function=", close: "\n</zyphra_tool_call>"}]
    stops: &chatml_stops ["<|im_end|>", "<|endoftext|>"]
    calls_end_reasoning: true

  # Qwen3-Coder's tags, with no line feed around the reasoning or between calls.
  - name: qwen4
    reasoning_parsers: [qwen4]
    model_types: [qwen4, qwen4_moe]
    template_markers: [["<function={function-name}>"]]
    reasoning: {open: "<think>", close: "</think>"}
    call_formats:
      - {like: qwen_function, separator: ""}
      - bare_qwen_function
      - hermes_near_miss
      - wrapped_function_with_json
      - function_with_json
    stops: *chatml_stops
    calls_end_reasoning: true

  - name: qwen3_coder
    aliases: [qwen3_xml, step3p5, step5, mimo, granite_toolcall_parser]
    model_types: [qwen3_5, qwen3_5_text, qwen3_5_moe, qwen3_5_moe_text, qwen3_next, qwen4_exp,
                  mimo_v2_flash, nemotron_h, step3p5, step3p7]
    template_markers: [["<function=", "<parameter="]]
    reasoning: *think
    call_formats: [qwen_function, bare_qwen_function, hermes_near_miss, wrapped_function_with_json, function_with_json]
    stops: *chatml_stops
    calls_end_reasoning: true

  - name: deepseek_v41
    reasoning_parsers: [deepseek_v41]
    template_markers: [["｜DSML｜ invoke"]]
    reasoning: &tight_think {open: "<think>", close: "</think>"}
    call_formats:
      - {like: spaced_dsml, section_open: "<｜DSML｜ calls>\n", section_close: "\n</｜DSML｜ calls>"}
      - {like: spaced_dsml, section_open: "<｜DSML｜ tool_calls>\n", section_close: "\n</｜DSML｜ tool_calls>"}
    stops: &deepseek_stops ["<｜end▁of▁sentence｜>"]

  - name: deepseek_v32
    model_types: [deepseek_v32]
    template_markers: [["｜DSML｜", function_calls]]
    reasoning: *tight_think
    call_formats: [{like: dsml, section_open: "<｜DSML｜function_calls>\n", section_close: "\n</｜DSML｜function_calls>"}]
    stops: *deepseek_stops

  - name: deepseek_v4
    reasoning_parsers: [deepseek_v4]
    model_types: [deepseek_v4]
    template_markers: [["｜DSML｜"]]
    reasoning: *tight_think
    call_formats: [{like: dsml, section_open: "<｜DSML｜tool_calls>\n", section_close: "\n</｜DSML｜tool_calls>"}]
    stops: *deepseek_stops

  - name: deepseek_v3
    reasoning_parsers: [deepseek_r1]
    model_types: [deepseek_v3]
    template_markers: [["<｜tool▁calls▁begin｜>", "```json"]]
    reasoning: *think
    call_formats:
      - like: deepseek
        open: "<｜tool▁call▁begin｜>function<｜tool▁sep｜>"
        name_close: "\n```json\n"
        close: "\n```<｜tool▁call▁end｜>"
        separator: "\n"
    stops: *deepseek_stops

  - name: deepseek_v31
    reasoning_parsers: [deepseek_v3, poolside_v1]
    template_markers: [["<｜tool▁calls▁begin｜>"]]
    reasoning: *tight_think
    call_formats:
      - {like: deepseek, open: "<｜tool▁call▁begin｜>", name_close: "<｜tool▁sep｜>", close: "<｜tool▁call▁end｜>"}
    stops: *deepseek_stops

  - name: step3
    reasoning_parsers: [step3]
    template_markers: [["<steptml:invoke"]]
    reasoning: &think_on_lines {open: "<think>", close: "</think>", before_close: "\n", after_close: "\n"}
    call_formats:
      - {like: step3, open: '<｜tool_call_begin｜>function<｜tool_sep｜><steptml:invoke name="'}
      - {like: step3, open: '<｜tool_call_begin｜><steptml:invoke name="'}

  - name: kimi_k2
    reasoning_parsers: [kimi_k2]
    model_types: [kimi_k2, kimi_k25, kimi_linear]
    template_markers: [["<|tool_calls_section_begin|>"]]
    reasoning: *tight_think
    call_formats:
      - syntax: named_json
        section_open: "<|tool_calls_section_begin|>"
        open: "<|tool_call_begin|>"
        name_close: "<|tool_call_argument_begin|>"
        close: "<|tool_call_end|>"
        section_close: "<|tool_calls_section_end|>"
    stops: ["<|im_end|>"]
    ids: in_name
    calls_end_reasoning: true

  - name: minimax_m2
    reasoning_parsers: [minimax_m2, minimax_m2_append_think]
    model_types: [minimax_m2]
    template_markers: [["<minimax:tool_call>"]]
    reasoning: *think
    call_formats: [{like: invoke, section_open: "<minimax:tool_call>\n", section_close: "\n</minimax:tool_call>"}]

  - name: dots
    template_markers: [["<dots_function_call>"]]
    reasoning: *think
    call_formats:
      - {like: invoke, section_open: "<dots_function_call>\n", section_close: "\n</dots_function_call>"}
      - {like: hermes_near_miss, open: "<dots_function_call>", close: "</dots_function_call>"}

  - name: k2_horizon
    reasoning_parsers: [k2_horizon]
    template_markers: [["<ifm|tool_calls>"]]
    reasoning:
      open: ["<ifm|think>", "<ifm|think_fast>", "<ifm|think_faster>"]
      close: ["</ifm|think>", "</ifm|think_fast>", "</ifm|think_faster>"]
    call_formats:
      - like: glm_lines
        section_open: "<ifm|tool_calls>\n"
        open: "<ifm|tool_call>"
        section_close: "\n</ifm|tool_calls>"
        tags:
          key_open: "<ifm|arg_key>"
          key_close: "</ifm|arg_key>\n<ifm|arg_value>"
          value_close: "</ifm|arg_value>\n"
          end: "</ifm|tool_call>"
    calls_end_reasoning: true

  - name: plamo3
    reasoning_parsers: [plamo3]
    template_markers: [["<|plamo:begin_tool_requests:plamo|>"]]
    reasoning: {open: "<|plamo:begin_think:plamo|>", close: "<|plamo:end_think:plamo|>"}
    call_formats:
      - syntax: named_json
        section_open: "<|plamo:begin_tool_requests:plamo|>"
        open: "<|plamo:begin_tool_request:plamo|><|plamo:begin_tool_name:plamo|>"
        name_close: "<|plamo:end_tool_name:plamo|><|plamo:begin_tool_arguments:plamo|>\
          <|plamo:constrain|>json<|plamo:msg|>"
        close: "<|plamo:end_tool_arguments:plamo|><|plamo:end_tool_request:plamo|>"
        section_close: "<|plamo:end_tool_requests:plamo|>"
    stops: ["<|plamo:tag|>"]

  - name: longcat
    template_markers: [["<longcat_tool_call>"]]
    reasoning: {open: "<longcat_think>", close: "</longcat_think>", before_close: "\n"}
    call_formats: [{like: json_object, open: "<longcat_tool_call>\n", close: "\n</longcat_tool_call>"}]

  - name: apertus
    template_markers: [["<|tools_prefix|>"]]
    reasoning: {open: "<|inner_prefix|>", close: "<|inner_suffix|>"}
    call_formats:
      - syntax: named_json
        section_open: "<|tools_prefix|>["
        open: '{"'
        name_close: '": '
        close: "}"
        separator: ", "
        section_close: "]<|tools_suffix|>"
    calls_end_reasoning: true

  - name: hy_v3
    reasoning_parsers: [hy_v3]
    template_markers: [["<tool_sep>", "<arg_key>"]]
    reasoning: *tight_think
    call_formats:
      - {like: glm_lines, section_open: "<tool_calls>\n", name_close: "<tool_sep>\n", section_close: "\n</tool_calls>"}

  - name: glm47
    reasoning_parsers: [glm47]
    model_types: [glm4_moe_lite, glm_moe_dsa]
    # The second is Laguna S, whose template prints the two tags apart.
    template_markers: [["</arg_key><arg_value>"], ['"</arg_key>" -}}', "<assistant>"]]
    reasoning: *tight_think
    call_formats: [glm]
    stops: &glm_stops ["<|observation|>", "<|user|>", "<|endoftext|>"]

  - name: ling3
    reasoning_parsers: [ling3]
    reasoning: *tight_think
    call_formats: [glm]
    calls_end_reasoning: true

  - name: glm45
    aliases: [poolside_v1]
    reasoning_parsers: [glm45]
    model_types: [glm4_moe, laguna]
    template_markers: [["<arg_key>"]]
    reasoning: {open: "<think>", close: "</think>", after_close: "\n"}
    call_formats: [glm_lines]
    stops: *glm_stops

  - name: gigachat3
    template_markers: [["<|role_sep|>"]]
    call_formats:
      - {like: json_object, open: "<|function_call|>"}
      - {like: json_object, open: "<|message_sep|>\n\nfunction call<|role_sep|>\n", confidence: ambiguous}
    one_call: true

  - name: granite-20b-fc
    template_markers: [["<|function_call_library|>"]]
    call_formats: [{like: json_object, open: "<function_call> "}]

  - name: granite
    reasoning_parsers: [granite]
    model_types: [granite]
    template_markers: [["<|start_of_role|>", "<|tool_call|>"]]
    reasoning:
      open: ["<think>", "Here is my thought process:", "Here's my thought process:"]
      close: ["</think>", "Here is my response:", "Here's my response:"]
    call_formats:
      - {like: json_array, section_open: "<|tool_call|>[", section_close: "]"}
      - {like: json_array, section_open: "<tool_call>[", section_close: "]"}
    answer_open: ["<response>"]
    answer_close: ["</response>"]

  - name: internlm
    template_markers: [["<|action_start|><|plugin|>"]]
    call_formats:
      - {like: json_object, open: "<|action_start|><|plugin|>\n", close: "<|action_end|>", arguments_key: parameters}

  - name: mistral
    reasoning_parsers: [mistral]
    model_types: [mistral, mistral3, ministral3, mixtral]
    template_markers: [["[TOOL_CALLS]"]]
    reasoning: {open: "[THINK]", close: "[/THINK]"}
    call_formats:
      - {syntax: named_json, open: "[TOOL_CALLS]", name_close: "[ARGS]"}
      - {like: json_array, section_open: "[TOOL_CALLS][", section_close: "]"}
    ids: nine_letters

  - name: llama4_pythonic
    model_types: [llama4, llama4_text]
    template_markers: [["<|python_start|>"], ["<|header_start|>", "[func_name1("]]
    call_formats: [python_list, {like: python, section_open: "<|python_start|>[", section_close: "]<|python_end|>"}]

  - name: llama3_json
    aliases: [llama4_json]
    model_types: [llama]
    template_markers: [["<|start_header_id|>ipython"], ["<|header_start|>"]]
    call_formats:
      - {like: llama_json, confidence: ambiguous, place: answer_start}
      - {like: llama_json, section_open: "<|python_tag|>"}
      - function_with_json
    stops: ["<|eot_id|>", "<|eom_id|>"]

  - name: pythonic
    call_formats: [python_list]

  - name: lfm2
    model_types: [lfm2, lfm2_moe]
    # The earlier templates list the tools, and show no call.
    template_markers: [["<|tool_call_start|>"], ["<|im_start|>", "List of tools: ", "bos_token"]]
    call_formats: [{like: python, section_open: "<|tool_call_start|>[", section_close: "]<|tool_call_end|>"}]

  - name: olmo3
    reasoning_parsers: [olmo3]
    model_types: [olmo3]
    template_markers: [["<function_calls>"]]
    reasoning: *think
    call_formats: [{like: python, section_open: "<function_calls>", separator: "\n", section_close: "</function_calls>"}]

  - name: nemotron_json
    template_markers: [["<TOOLCALL>["]]
    reasoning: *think
    call_formats: [{like: json_array, section_open: "<TOOLCALL>[", section_close: "]</TOOLCALL>"}]

  - name: phi4_mini_json
    template_markers: [["functools["]]
    call_formats: [{like: json_array, section_open: "functools[", section_close: "]", confidence: ambiguous}]

  - name: xlam
    template_markers: [[xLAM]]
    reasoning: *think
    call_formats:
      - {like: json_array, section_open: "[", section_close: "]", confidence: ambiguous, place: answer_start}
      - {like: json_array, section_open: "```json\n[", section_close: "]\n```", confidence: ambiguous}
      - {like: json_array, section_open: "[TOOL_CALLS][", section_close: "]"}
      - {like: json_array, section_open: "<tool_call>[", section_close: "]</tool_call>"}

  - name: hunyuan_a13b
    reasoning_parsers: [hunyuan_a13b]
    template_markers: [["<|extra_0|>", "<tool_calls>"]]
    reasoning: *think_on_lines
    call_formats: [{like: json_array, section_open: "<tool_calls>[", section_close: "]</tool_calls>"}]
    answer_open: ["<answer>", "助手："]
    answer_close: ["</answer>"]

  - name: minimax
    template_markers: [["<beginning_of_sentence>", "<tool_calls>"]]
    reasoning: *think
    call_formats: [{like: json_object, section_open: "<tool_calls>\n", section_close: "\n</tool_calls>"}]

  - name: jamba
    template_markers: [["<tool_calls>"]]
    call_formats: [{section_open: "<tool_calls>[\n    ", separator: ",\n    ", section_close: "\n]</tool_calls>"}]

  - name: ernie45
    reasoning_parsers: [ernie45]
    template_markers: [["<response>", "<tool_call>"]]
    reasoning: *think
    call_formats: [hermes]
    answer_open: ["<response>"]
    answer_close: ["</response>"]

  - name: hermes
    aliases: [granite4, qwen3_json, ripple]
    reasoning_parsers: [granite_thinking_parser, holo2, mimo, nemotron_v3, qwen3, ripple, step3p5, step5]
    model_types: [qwen2, qwen2_moe, qwen3, qwen3_moe, qwen3_vl, qwen3_vl_moe, granitemoehybrid, smollm3]
    template_markers: [["<tool_call>"]]
    reasoning: *think
    call_formats:
      - hermes
      - {like: hermes_near_miss, open: "<tools>", close: "</tools>"}
      - {like: qwen_function, confidence: near_miss}
      - bare_qwen_function
      - wrapped_function_with_json
      - function_with_json
      - hermes_without_opener
    stops: *chatml_stops
    calls_end_reasoning: true

  # For a template that shows no calls. SmolLM2 was trained on the second format.
  - name: none
    call_formats:
      - hermes
      - {like: json_array, section_open: "<tool_call>[", section_close: "]</tool_call>"}
      - hermes_without_opener
