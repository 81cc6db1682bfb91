# What /openapi.json says of each route. The table in routes.h decides which routes it lists.
#
# Schemas are JSON Schema, with two shorthands. `$ref: Name` points into components.schemas. `members` gives an
# object's properties, of which those that end in ! are required.

description: >-
  Unknown fields are accepted, null reads as absent, and a number may be a string.
  A request that breaks its schema is refused. So is one that
  breaks a rule which spans fields or depends on the model. A limit on a string's length counts its bytes in UTF-8.

shapes:
  - &string {type: string}
  - &integer {type: integer}
  - &number {type: number}
  - &boolean {type: boolean}
  - &count {type: integer, minimum: 0}
  - &object {type: object}
  - &integers {type: array, items: *integer}
  - &numbers {type: array, items: *number}
  - &name {type: string, minLength: 1}
  - &numeral "^[ +]*-?([0-9]+[.]?[0-9]*|[.][0-9]+)([eE][-+]?[0-9]+)? *$"
  # These may be null.
  - &text {type: [string, "null"]}
  - &flag {anyOf: [{type: [boolean, "null"]}, {enum: [0, 1, "true", "false", "True", "False"]}]}
  - &map {type: [object, "null"]}
  - &any_int {type: [integer, string, "null"], pattern: *numeral, minimum: -2147483648, maximum: 2147483647}
  - &from_minus_1 {type: [integer, string, "null"], pattern: *numeral, minimum: -1, maximum: 2147483647}
  - &from_0 {type: [integer, string, "null"], pattern: *numeral, minimum: 0, maximum: 2147483647}
  - &from_1 {type: [integer, string, "null"], pattern: *numeral, minimum: 1, maximum: 2147483647}
  - &choices {type: [integer, string, "null"], pattern: *numeral, minimum: 1, maximum: 1024}
  - &alternatives {type: [integer, string, "null"], pattern: *numeral, minimum: -1, maximum: 2147483647,
                   description: "At most --max-logprobs. -1 is the whole vocabulary."}
  - &penalty {type: [number, string, "null"], pattern: *numeral, minimum: -2, maximum: 2}
  - &salt {type: [string, "null"], maxLength: 1024}
  - &side {enum: [left, right, null]}
  - &model {type: [string, "null"], description: "A name from /v1/models, or any with --any-model-name."}
  - &definition {type: [string, "null"], description: At most 1 MiB.}
  - &schema {type: [object, string, "null"], description: A JSON schema of at most 1 MiB.}
  - &options {type: [array, "null"], items: *string, minItems: 1, maxItems: 4096}
  - &unsupported {enum: [null, false, "", []], description: Not supported.}
  - &cut {enum: [budget, loop, room], description: Why the server closed the model's reasoning.}
  - &status {enum: [in_progress, completed, incomplete, failed]}
  - &listed_tokens {type: [array, "null"], items: *integer}
  - &hello [{role: user, content: Hello}]

errors:
  always:
    400: The request is invalid, or its prompt does not fit.
    408: The request took too long to arrive.
    413: The body is too large.
    415: The body's Content-Encoding is not gzip, deflate or zstd.
    429: The server is full; see Retry-After.
    431: The headers are too large.
    500: The server failed.
    503: The server is loading, paused, stalled or shutting down.
  keyed:
    401: The key is missing or wrong.
    403: A web page from this origin may not use the server.
  naming:
    404: The model, adapter or stored response does not exist.

security: [{bearer: []}, {header: []}]

# A route takes `query`, and a JSON `body` or a `form`. It gives a JSON `reply`, `text` of the listed types, or a
# stream of `events`, or of `chunks` and then [DONE].
routes:
  POST /v1/chat/completions:
    body: {$ref: ChatRequest}
    example: &chat {messages: *hello, max_tokens: 16}
    reply: {$ref: ChatCompletion}
    chunks: {anyOf: [{$ref: ChatChunk}, {$ref: Error}]}
  POST /v1/chat/completions/batch:
    body:
      allOf: [{$ref: ChatSettings}, {$ref: ChatFields}]
      members: {messages!: {type: array, items: {$ref: ChatMessages}, minItems: 1, maxItems: 1024}}
      description: n must be 1, and stream false.
    reply: {$ref: ChatCompletion}
  POST /v1/completions:
    body: {$ref: CompletionRequest}
    example: &prompt {prompt: Hello}
    reply: {$ref: Completion}
    chunks: {anyOf: [{$ref: Completion}, {$ref: Error}]}
  POST /infill:
    body: {$ref: InfillRequest}
    example: {input_prefix: "def add(a, b):\n", input_suffix: "\n", n_predict: 16}
    reply: {$ref: Infill}
    chunks: {anyOf: [{$ref: Infill}, {$ref: Error}]}
  POST /invocations:
    body:
      anyOf: [{$ref: ChatRequest}, {$ref: CompletionRequest}, {$ref: PoolingRequest}, {$ref: ScoreRequest},
              {$ref: RerankRequest}]
    example: {messages: *hello, max_tokens: 16, input: Hello}  # a pooling model reads `input`
    reply: {anyOf: [{$ref: ChatCompletion}, {$ref: Completion}, {$ref: Pooled}]}
    chunks: {anyOf: [{$ref: ChatChunk}, {$ref: Completion}, {$ref: Error}]}
  POST /v1/messages:
    {body: {$ref: MessagesRequest}, example: *chat, reply: {$ref: Message}, events: {$ref: MessageEvent}}
  POST /v1/messages/count_tokens:
    {body: {$ref: MessagesPrompt}, example: {messages: *hello}, reply: {members: {input_tokens!: *count}}}
  POST /v1/responses:
    body: {$ref: ResponseRequest}
    example: &input {input: Hello, max_output_tokens: 16}
    reply: {$ref: Response}
    events: {$ref: ResponseEvent}
  POST /v1/responses/input_tokens:
    body: {$ref: ResponseRequest}
    example: *input
    reply: {members: {object!: {const: response.input_tokens}, input_tokens!: *count}}
  POST /v1/responses/{id}/cancel: {reply: {$ref: Response}}
  GET /v1/responses/{id}:
    query: {stream: *boolean, starting_after: {type: integer, minimum: 0, maximum: 2147483647}}
    reply: {$ref: Response}
    events: {$ref: ResponseEvent}
  GET /v1/responses/{id}/input_items:
    query:
      after: *string
      limit: {type: integer, minimum: 1, maximum: 100, default: 20}
      order: {type: string, enum: [asc, desc], default: desc}
    reply:
      members:
        object!: {const: list}
        data!: {type: array, items: {members: {id!: *string, type!: *string}}}
        first_id!: *string
        last_id!: *string
        has_more!: *boolean
  DELETE /v1/responses/{id}: {reply: {members: {id!: *string, object!: {const: response}, deleted!: {const: true}}}}
  POST /inference/v1/generate:
    body: {$ref: GenerateRequest}
    example: {token_ids: [1, 2], sampling_params: {max_tokens: 16}}
    reply: {$ref: Generated}
    chunks: {anyOf: [{$ref: Generated}, {$ref: Error}]}
  POST /v1/chat/completions/render: {body: {$ref: ChatRequest}, example: *chat, reply: {$ref: GenerateRequest}}
  POST /v1/completions/render:
    {body: {$ref: CompletionRequest}, example: *prompt, reply: {type: array, items: {$ref: GenerateRequest}}}
  POST /v1/messages/render: {body: {$ref: MessagesRequest}, example: *chat, reply: {$ref: GenerateRequest}}
  POST /v1/responses/render: {body: {$ref: ResponseRequest}, example: *input, reply: {$ref: GenerateRequest}}
  POST /v1/chat/completions/derender:
    body:
      members: {model: *model, stream: *flag, chat_request: {type: [object, "null"], description: Required if the model has a parser.}}
      anyOf: [{members: {generate_response!: {$ref: GeneratedTokens}}}, {$ref: DerenderChunk}]
    example: {generate_response: &generated {choices: [{token_ids: [72, 105]}]}, chat_request: {messages: *hello}}
    reply: {anyOf: [{$ref: ChatCompletion}, {members: {chunk!: {$ref: ChatChunk}, stream_state!: *object}}]}
  POST /v1/completions/derender:
    body:
      members: {model: *model, stream: *flag, completion_request: *map}
      anyOf:
        - members: {generate_responses!: {type: array, items: {$ref: GeneratedTokens}, minItems: 1, maxItems: 1024}}
        - $ref: DerenderChunk
    example: {generate_responses: [*generated]}
    reply: {anyOf: [{$ref: Completion}, {members: {chunk!: {$ref: Completion}, stream_state!: *object}}]}
  GET /inference/v1/render_fingerprint:
    query: {model: {type: string, description: One of several models.}}
    reply: {members: {render_fingerprint!: *string, manifest!: *object}}
  POST /inference/v1/abort_requests:
    body: {members: {request_ids!: &request_ids {type: [array, string], items: *string, maxItems: 65536}}}
    reply: &aborted {members: {status!: {const: aborted}, aborted!: *count}}
  POST /abort_requests: {body: {members: {request_ids: {anyOf: [*request_ids, {type: "null"}]}}}, reply: *aborted}
  POST /tokenize:
    body:
      members: {model: *model, return_token_strs: *flag}
      anyOf: [{members: {prompt!: *string, add_special_tokens: *flag}}, {$ref: ChatPrompt}]
    example: *prompt
    reply:
      members:
        count!: *count
        max_model_len!: *count
        tokens!: *integers
        token_strs!: {type: [array, "null"], items: *string}
  POST /detokenize:
    body: {members: {model: *model, tokens!: {$ref: TokenIds}}}
    example: {tokens: [1, 2]}
    reply: {members: {prompt!: *string}}

  POST /v1/embeddings:
    body: {$ref: VectorRequest}
    example: &texts {input: [Hello]}
    text: [application/octet-stream]
    reply:
      allOf: [{$ref: Pooled}]
      members:
        data!:
          type: array
          items:
            members:
              index!: *count
              object!: {const: embedding}
              embedding!: {anyOf: [*numbers, {type: array, items: *numbers}, *string]}
              late_chunking: &late_chunking
                members:
                  strategy!: {const: fixed_tokens}
                  chunk_size!: *count
                  input_tokens!: *count
                  chunks!: {type: array, items: {members: {token_range!: *integers, char_range!: *listed_tokens}}}
  POST /v2/embed:
    body:
      members:
        model: *model
        input_type: {type: [string, "null"], description: "One of Cohere's, or the name of one of the model's prompts."}
        embedding_types: {type: [array, "null"], items: {enum: [float, binary, ubinary, base64]}}
        truncate: {enum: [NONE, START, END, null]}
        max_tokens: {allOf: [*from_1], description: Within the model's context.}
        output_dimension: {allOf: [*from_1], description: At most the model's.}
        cache_salt: *salt
        priority: *any_int
        request_id: *text
        images: *unsupported
      anyOf:
        - members: {texts!: {type: array, items: *string, minItems: 1, maxItems: 4096}}
        - members:
            inputs!:
              type: array
              minItems: 1
              maxItems: 4096
              items: {members: {content!: {type: array, items: {members: {type!: {const: text}, text: *text}}}}}
    example: {texts: [Hello]}
    reply:
      members:
        id!: *string
        response_type!: {const: embeddings_by_type}
        embeddings!: {type: object, additionalProperties: {type: array, items: {anyOf: [*numbers, *string]}}}
        texts: {type: array, items: *string}
        meta!: {members: {billed_units!: {members: {input_tokens!: *count}}}}
  POST /pooling:
    text: [application/octet-stream]
    body: {allOf: [{$ref: VectorRequest}], members: {task: {enum: [embed, token_embed, classify, token_classify, null]}}}
    example: *texts
    reply:
      allOf: [{$ref: Pooled}]
      members:
        data!:
          type: array
          items:
            members:
              index!: *count
              object!: {const: pooling}
              late_chunking: *late_chunking
              data!: {anyOf: [*numbers, {type: array, items: *numbers}, *string]}
  POST /classify:
    body: {$ref: PoolingRequest}
    example: *texts
    reply:
      allOf: [{$ref: Pooled}]
      members:
        data!: {type: array, items: {members: {index!: *count, label!: *string, probs!: *numbers, num_classes!: *count}}}
  POST /score: &score
    body: {$ref: ScoreRequest}
    example: {text_1: "When is high water?", text_2: [At six.]}
    reply:
      allOf: [{$ref: Pooled}]
      members: {data!: {type: array, items: {members: {index!: *count, object!: {const: score}, score!: *number}}}}
  POST /v1/score: *score
  POST /rerank: &rerank
    body: {$ref: RerankRequest}
    example: {query: "When is high water?", documents: [At six.]}
    reply:
      allOf: [{$ref: Pooled}]
      members:
        results!:
          type: array
          items: {members: {index!: *count, relevance_score!: *number, document: {members: {text!: *string}}}}
  POST /v1/rerank: *rerank
  POST /v2/rerank: *rerank

  POST /v1/audio/transcriptions: &speech
    form: {$ref: SpeechRequest}
    reply: {$ref: Transcription}
    text: [text/plain, text/vtt]
    chunks: {anyOf: [{$ref: SpeechChunk}, {$ref: Error}]}
  POST /v1/audio/translations: *speech

  POST /v1/load_lora_adapter:
    body: {members: {lora_name!: *name, lora_path!: *name, load_inplace: *flag}}
    text: [text/plain]
  POST /v1/unload_lora_adapter: {body: {members: {lora_name!: *name}}, text: [text/plain]}

  GET /health: {}
  GET /ping: {}
  POST /ping: {}
  GET /version: {reply: {members: {version!: *string}}}
  GET /metrics: {text: [text/plain]}
  GET /load: {reply: {members: {server_load!: *count}}}
  GET /v1/models:
    reply:
      members:
        object!: {const: list}
        data!: {type: array, items: {$ref: Model}}
        first_id!: *string
        last_id!: *string
        has_more!: {const: false}
  GET /v1/models/{id}: {reply: {$ref: Model}}
  GET /tokenizer_info:
    reply:
      members: {tokenizer_class!: *string, model_max_length!: *count, chat_template!: *string, dialect!: *string}
      additionalProperties: {type: string, description: "A special token, such as eos_token."}
  POST /pause:
    query:
      mode: &pause_mode {type: string, enum: [abort, wait, keep], default: abort}
      clear_cache: {type: boolean, default: true}
      model: &one_model {type: string, description: "One of several models, in place of all."}
    reply: {members: {status!: {const: paused}}}
  POST /sleep:
    query: {level: {type: integer, minimum: 0, maximum: 2, default: 1}, mode: *pause_mode, model: *one_model}
    reply: {members: {status!: {const: paused}, level!: *count}}
  POST /resume: {query: {model: *one_model}, reply: {members: {status!: {const: resumed}}}}
  POST /wake_up:
    query: {tags: {type: array, items: {enum: [weights, kv_cache, scheduling]}}, model: *one_model}
    reply: {members: {status!: {enum: [resumed, paused]}, tags!: {type: [array, "null"], items: *string}}}
  GET /is_paused: {query: {model: *one_model}, reply: {members: {is_paused!: *boolean}}}
  GET /is_sleeping: {query: {model: *one_model}, reply: {members: {is_sleeping!: *boolean}}}
  POST /reset_prefix_cache: {query: {model: *one_model}, reply: {members: {success!: *boolean}}}
  POST /is_scaling_elastic_ep:
    reply:
      members:
        is_scaling_elastic_ep!: *boolean
        phase!: {enum: [idle, committing]}
        requested_data_parallel_size!: {type: [integer, "null"]}
        data_parallel_size!: *count
        engines!: {type: array, items: {members: {placement!: *string, open_sequences!: *count, total_sequences!: *count}}}
  POST /scale_elastic_ep:
    body:
      members:
        new_data_parallel_size!: {type: [integer, string], pattern: *numeral, minimum: 1, maximum: 1024}
        drain_timeout: {type: [integer, string, "null"], pattern: *numeral, minimum: 1, maximum: 86400}
    reply: {members: {message!: *string}}
  GET /: &page {text: [text/html]}
  GET /docs: *page
  GET /redoc: *page
  GET /openapi.json: {reply: *object}

components:
  securitySchemes:
    bearer: {type: http, scheme: bearer}
    header: {type: apiKey, in: header, name: x-api-key}
  responses:
    Error: {description: An error, content: {application/json: {schema: {$ref: Error}}}}
    AnthropicError: {description: An error, content: {application/json: {schema: {$ref: AnthropicError}}}}
  schemas:
    Error:
      members:
        error!:
          members:
            message!: *string
            type!: *string
            param!: *text
            code!: {type: string, description: "context_length_exceeded, rate_limit_exceeded, or else the status."}
    AnthropicError: {members: {type!: {const: error}, error!: {members: {type!: *string, message!: *string}}}}

    # What the APIs' requests share.
    TokenIds: {type: array, items: &token {type: [integer, string], pattern: *numeral, minimum: 0, maximum: 2147483647}}
    Stops:
      anyOf: [&stop {type: string, minLength: 1, maxLength: 1024}, {type: [array, "null"], items: *stop, maxItems: 256}]
    Format:
      anyOf:
        - {type: [object, "null"], members: {type!: {enum: [text, json_object]}}}
        - {description: "xgrammar's `format`, or `structures` and `triggers`.", members: {type!: {const: structural_tag}}}
        - members: {type!: {const: json_schema}, schema!: {type: [object, string]}}
        - members: {type!: {const: json_schema}, json_schema!: {members: {schema: *schema}}}
    Parameters:
      description: What is left out takes the checkpoint's default. At most one field may ask for a format.
      members:
        temperature: {type: [number, string, "null"], pattern: *numeral, minimum: 0, maximum: 1000}
        top_k: *from_minus_1
        top_p: {type: [number, string, "null"], pattern: *numeral, exclusiveMinimum: 0, maximum: 1}
        min_p: {type: [number, string, "null"], pattern: *numeral, minimum: 0, maximum: 1}
        presence_penalty: *penalty
        frequency_penalty: *penalty
        repetition_penalty: {type: [number, string, "null"], pattern: *numeral, minimum: 0.001, maximum: 1000}
        seed: {type: [integer, string, "null"], pattern: *numeral, minimum: -9223372036854775808, maximum: 18446744073709551615}
        logit_bias:
          type: [object, "null"]
          description: By token id. A bias is clamped to 100 either way.
          maxProperties: 4096
          propertyNames: {pattern: "^[0-9]+$"}
          additionalProperties: {type: [number, string], pattern: *numeral}
        stop: {$ref: Stops}
        stop_token_ids: {type: [array, "null"], items: *token, maxItems: 4096}
        ignore_eos: *flag
        include_stop_str_in_output: *flag
        skip_special_tokens: *flag
        min_tokens: *from_0
        prompt_logprobs: *alternatives
        repetition_detection:
          type: [object, "null"]
          description: On when max_pattern_size is above 0; min_count must then be at least 2.
          members:
            max_pattern_size: &pattern {type: [integer, string, "null"], pattern: *numeral, minimum: 0, maximum: 8192}
            min_pattern_size: *pattern
            min_count: *pattern
        response_format: {$ref: Format}
        structured_outputs:
          type: [object, "null"]
          members:
            json: *schema
            json_object: *flag
            regex: *definition
            choice: *options
            grammar: *definition
            structural_tag: {type: [object, string, "null"]}
            disable_any_whitespace: *flag
            disable_additional_properties: *flag
        guided_json: *schema
        guided_regex: *definition
        guided_choice: *options
        guided_grammar: *definition
        truncate_prompt_tokens: *from_minus_1
        truncation_side: *side
        cache_salt: *salt
        kv_transfer_params: {description: "What a router adds for disaggregated prefill. Only a server with NixlConnector or --enable-prompt-token-ids reads it."}
        priority: *any_int
        stream_interval: *from_1
        use_beam_search: *flag
        length_penalty: {type: [number, string, "null"], pattern: *numeral}
        allowed_token_ids: {type: [array, "null"], items: *token}
        bad_words: {anyOf: [{$ref: Stops}, {const: ""}]}
        logits_processors: *unsupported
        logprob_token_ids: {type: [array, "null"], items: *token, maxItems: 256}
        prompt_embeds: *unsupported
        chat_template: *unsupported
        moderation: *unsupported
    TemplateFields:
      members:
        model: *model
        chat_template: {description: "A Jinja template, with --trust-request-chat-template."}
        chat_template_kwargs: *map
        documents: {type: [array, "null"], items: *object, maxItems: 20000}
        mm_processor_kwargs:
          type: [object, "null"]
          members: {min_pixels: *from_1, max_pixels: *from_1, max_soft_tokens: *from_1, size: *map}
        add_generation_prompt: *flag
        continue_final_message: *flag
        reasoning_effort: *text
        reasoning: {type: [object, "null"], members: {effort: *text}}
        thinking_token_budget: *from_minus_1
    Part:
      description: A part that the model cannot take becomes a placeholder.
      anyOf:
        - *text
        - members: {type: {enum: &text_types [text, input_text, output_text, refusal, null]}, text: *text}
        - members: {type!: {const: refusal}, refusal!: *string}
        - members:
            type!: {enum: [image_url, input_image]}
            image_url!: {anyOf: [*string, {members: {url!: *string}}]}
        - description: An image that came before, with the same uuid.
          members: {type!: {const: image_url}, uuid!: {type: string, minLength: 1}}
        - members: {type!: {const: image}, source!: {members: {data: *text, url: *text}}}
        - members: {type!: {const: thinking}, thinking!: *string}
        - members: {type!: {const: tool_use}, id: *text, name: *text, input: {}}
        - members:
            type!: {const: tool_result}
            tool_use_id: *text
            is_error: *flag
            status: *text
            content: {type: [string, array, "null"], description: "Parts, or a tool_reference with its tool_name."}
        - members:
            type!: {const: document}
            title: *text
            context: *text
            source!: {members: {type!: *string, data: *text, content: {type: [string, array]}}}
        - members: {type!: {const: search_result}, title: *text, source: *text, content!: {type: array}}
        - members: {type!: {type: string, not: {enum: *text_types}}}
    Content: {anyOf: [*text, {type: array, items: {$ref: Part}, maxItems: 20000}]}
    Function: {members: {name!: *name, description: *text, parameters: *map, strict: *flag}}
    ToolChoice:
      anyOf:
        - &mode {enum: [auto, none, required, null]}
        - members: {type!: {const: allowed_tools}, mode: *mode, tools: &allowed {type: [array, "null"], items: *object}}
        - members: {type!: {const: allowed_tools}, allowed_tools!: {members: {mode: *mode, tools: *allowed}}}
        - description: One tool, by `name`, `function.name`, `namespace` and `name`, or a hosted tool's `type`.
          members: {type: {type: [string, "null"], not: {const: allowed_tools}}}

    # Chat Completions, Completions and /inference/v1/generate.
    ChoicesFields:
      members:
        model: *model
        stream: *flag
        stream_options: {type: [object, "null"], members: {include_usage: *flag, continuous_usage_stats: *flag}}
        request_id: *text
        return_token_ids: *flag
        return_tokens_as_token_ids: *flag
    ChatMessage:
      members:
        role!: &role {type: string, minLength: 1, examples: [system, developer, user, assistant, tool]}
        content: {$ref: Content}
        name: *text
        refusal: *text
        reasoning: *text
        reasoning_content: *text
        tool_call_id: *text
        tool_calls:
          type: [array, "null"]
          maxItems: 2048
          items: {members: {id: *text, function: &call {type: [object, "null"], members: {name: *text, arguments: {}}}}}
        function_call: *call
    ChatMessages: {type: array, items: {$ref: ChatMessage}, minItems: 1, maxItems: 20000}
    ChatPrompt: {allOf: [{$ref: ChatFields}], members: {messages!: {$ref: ChatMessages}}}
    ChatFields:
      allOf: [{$ref: TemplateFields}]
      members:
        tools:
          type: [array, "null"]
          maxItems: 2048
          items:
            anyOf:
              - members: {type: {enum: &function [function, "", null]}, function!: {$ref: Function}}
              - members: {type!: {const: custom}, custom!: {members: {name!: *name, description: *text, format: *map}}}
              - {description: Left out., members: {type!: {type: string, not: {enum: *function}}}}
        tool_choice: {$ref: ToolChoice}
        parallel_tool_calls: *flag
        functions: *unsupported
    ChatRequest: {allOf: [{$ref: ChatPrompt}, {$ref: ChatSettings}]}
    ChatSettings:
      allOf: [{$ref: Parameters}, {$ref: ChoicesFields}]
      members:
        n: *choices
        max_tokens: *from_1
        max_completion_tokens: *from_1
        logprobs: *flag
        top_logprobs: *alternatives
        echo: *flag
        include_reasoning: *flag
        return_prompt_text: *flag
        mm_payload: {description: "For /render: tensors, metadata or none."}
        modalities: {type: [array, "null"], items: {const: text}}
        audio: *unsupported
    CompletionRequest:
      allOf: [{$ref: Parameters}, {$ref: ChoicesFields}]
      members:
        prompt!:
          anyOf:
            - *string
            - {type: array, items: *token, minItems: 1}
            - {type: array, items: {anyOf: [*string, {$ref: TokenIds}]}, minItems: 1, maxItems: 1024}
        n: *choices
        best_of: {type: [integer, string, "null"], pattern: *numeral, minimum: 1, maximum: 1024, description: At most n.}
        max_tokens:
          type: [integer, string, "null"]
          pattern: *numeral
          minimum: 0
          maximum: 2147483647
          default: 16
          description: Null lifts the limit. 0 needs echo or prompt_logprobs.
        logprobs: *alternatives
        echo: *flag
        add_special_tokens: *flag
        suffix: {anyOf: [*text, {const: false}], description: Needs a model with fill-in-the-middle tokens.}
        documents: *unsupported
    InfillRequest:
      allOf: [{$ref: Parameters}]
      members:
        model: *model
        input_prefix!: *string
        input_suffix!: *string
        prompt: *text
        input_extra: {type: [array, "null"], items: {members: {filename: *text, text!: *string}}}
        n_predict: *from_minus_1
        repeat_penalty: {type: [number, string, "null"], pattern: *numeral, minimum: 0.001, maximum: 1000}
        stream: *flag
    Infill:
      members:
        content!: *string
        stop!: *boolean
        stop_type: {enum: [eos, limit, word]}
        stopping_word: *string
        tokens_evaluated: *count
        tokens_cached: *count
        tokens_predicted: *count
        timings: *object
    GenerateRequest:
      allOf: [{$ref: ChoicesFields}]
      members:
        token_ids!: {type: array, items: *token, minItems: 1}
        sampling_params:
          anyOf:
            - {type: "null"}
            - allOf: [{$ref: Parameters}]
              members:
                n: *choices
                max_tokens: *from_0
                logprobs: *alternatives
                prompt_logprob_start: *from_0
                prompt_logprob_token_ids:
                  description: For each scored token of the prompt, the ids to score in its place. -1 is padding.
                  type: [array, "null"]
                  items: {type: array, items: {type: integer, minimum: -1}, maxItems: 4096}
        output_mode: {enum: [tokens, text, derender, null]}
        parse_context: {type: [object, "null"], description: "From /render: the chat's tools and thinking."}
        features: {type: [object, "null"], description: "From /render: the chat's images."}
        reasoning_ended: *flag
        token_offsets: {description: "From /render, with `return_token_offsets`: each token's range of characters."}
        cache_salt: *salt
        priority: *any_int
    GeneratedTokens:
      description: A reply or a chunk of /inference/v1/generate, with the output_mode tokens.
      members: {choices: {type: [array, "null"], items: {members: {token_ids: *listed_tokens}}, maxItems: 1024}}
    DerenderChunk:
      members:
        generate_chunk!: {$ref: GeneratedTokens}
        stream_state: {description: What the call for the chunk before gave.}
        prompt_token_ids: {description: "The prompt. A whole completion takes a list for each prompt."}
        prompt_tokens: {description: "Their number, for `usage`; likewise."}
    Usage:
      members:
        prompt_tokens!: *count
        completion_tokens!: *count
        total_tokens!: *count
        prompt_tokens_details: {members: {cached_tokens!: *count, created_cache_tokens!: *count}}
        completion_tokens_details: {members: {reasoning_tokens!: *count}}
    Choice:
      members:
        index!: *count
        finish_reason!: {enum: [stop, length, tool_calls, repetition, abort, null]}
        stop_reason: {type: [string, integer, "null"]}
        reasoning_cut: *cut
        token_ids: *listed_tokens
    Choices:
      members:
        created!: *integer
        model!: *string
        usage: {$ref: Usage}
        prompt_token_ids: *listed_tokens
        prompt_logprobs: {$ref: PromptLogprobs}
        metrics: {$ref: RequestMetrics}
    RequestMetrics:
      description: With --enable-per-request-metrics, for a request of one choice.
      type: [object, "null"]
      members:
        time_to_first_token_ms!: *number
        time_to_first_content_token_ms: {type: [number, "null"]}
        generation_time_ms!: *number
        queue_time_ms!: *number
        mean_itl_ms: {type: [number, "null"]}
        tokens_per_second: {type: [number, "null"]}
    PromptLogprobs:
      type: [array, "null"]
      items:
        type: [object, "null"]
        additionalProperties: {members: {logprob!: *number, rank!: *integer, decoded_token!: *string}}
    TokenLogprob: {members: {token!: *string, logprob!: *number, bytes!: {anyOf: [*integers, {type: "null"}]}}}
    ChatLogprobs:
      type: [object, "null"]
      members:
        content!:
          type: array
          items: {allOf: [{$ref: TokenLogprob}], members: {top_logprobs!: {type: array, items: {$ref: TokenLogprob}}}}
    ChatCompletion:
      allOf: [{$ref: Choices}]
      members:
        id!: *string
        object!: {const: chat.completion}
        usage!: {$ref: Usage}
        prompt_text: *text
        choices!:
          type: array
          items:
            allOf: [{$ref: Choice}]
            members:
              logprobs!: {$ref: ChatLogprobs}
              message!:
                members:
                  role!: {const: assistant}
                  content!: *text
                  refusal!: {type: "null"}
                  reasoning!: *text
                  tool_calls:
                    type: array
                    items:
                      anyOf:
                        - members:
                            id!: *string
                            type!: {const: function}
                            function!: {members: {name!: *string, arguments!: *string}}
                        - &custom_call
                          members: {id!: *string, type!: {const: custom}, custom!: {members: {name!: *string, input!: *string}}}
    ChatChunk:
      allOf: [{$ref: Choices}]
      members:
        id!: *string
        object!: {const: chat.completion.chunk}
        choices!:
          type: array
          items:
            allOf: [{$ref: Choice}]
            members:
              logprobs!: {$ref: ChatLogprobs}
              delta!:
                members:
                  role: {const: assistant}
                  content: *string
                  reasoning: *string
                  tool_calls:
                    type: array
                    items:
                      members: {index!: *count}
                      anyOf:
                        - members:
                            id: *string
                            type: {const: function}
                            function!: {members: {name: *string, arguments!: *string}}
                        - *custom_call
    Completion:
      description: A whole reply, or a chunk of a stream.
      allOf: [{$ref: Choices}]
      members:
        id!: *string
        object!: {const: text_completion}
        choices!:
          type: array
          items:
            allOf: [{$ref: Choice}]
            members:
              text!: *string
              prompt_token_ids: *listed_tokens
              prompt_logprobs: {$ref: PromptLogprobs}
              logprobs!:
                type: [object, "null"]
                members:
                  tokens!: {type: array, items: *string}
                  text_offset!: *integers
                  token_logprobs!: {type: array, items: {type: [number, "null"]}}
                  top_logprobs!: {type: array, items: {type: [object, "null"], additionalProperties: *number}}
    IdLogprob: {members: {token_id!: *count, logprob!: *number, rank!: *integer}}
    Generated:
      description: A whole reply, or a chunk of a stream.
      allOf: [{$ref: Choices}]
      members:
        request_id!: *string
        object!: {enum: [generate, generate.chunk]}
        output_mode: {enum: [tokens, text, derender]}
        prompt_token_id_logprobs: {type: string, description: A .npy file in base64.}
        choices!:
          type: array
          items:
            allOf: [{$ref: Choice}]
            members:
              token_ids!: *integers
              text: *string
              sampling_mask: {type: array, items: *integers}
              message: {type: object, description: "With derender, as in a chat completion."}
              delta: {type: object, description: "Likewise, in a stream."}
              logprobs!:
                anyOf:
                  - $ref: ChatLogprobs
                  - members:
                      content!:
                        type: array
                        items: {allOf: [{$ref: IdLogprob}], members: {top_logprobs!: {type: array, items: {$ref: IdLogprob}}}}

    # Messages.
    MessagesPrompt:
      allOf: [{$ref: TemplateFields}]
      members:
        system: {$ref: Content}
        messages!:
          type: array
          minItems: 1
          maxItems: 20000
          items: {members: {role!: {enum: [user, assistant, system]}, content: {$ref: Content}}}
        tools:
          type: [array, "null"]
          maxItems: 2048
          items:
            anyOf:
              - members: {type: *text, name!: *name, description: *text, input_schema: *map, strict: *flag, defer_loading: *flag}
              - description: A built-in tool that the client runs, or one of the provider's, which is left out.
                members: {type!: {type: string, not: {enum: [custom, ""]}}, input_schema: {type: "null"}}
        tool_choice:
          anyOf:
            - {type: [object, "null"], members: {type: {enum: [auto, any, none, null]}, disable_parallel_tool_use: *flag}}
            - members: {type!: {const: tool}, name!: *string, disable_parallel_tool_use: *flag}
        thinking: {type: [object, "null"], members: {type: *text, budget_tokens: *from_0}}
        output_config: {type: [object, "null"], members: {effort: *text}}
    MessagesRequest:
      allOf: [{$ref: MessagesPrompt}, {$ref: Parameters}]
      members:
        stream: *flag
        max_tokens: *from_0
        stop_sequences: {$ref: Stops}
        output_config: {type: [object, "null"], members: {format: {$ref: Format}}}
        output_format: {$ref: Format}
    Block:
      anyOf:
        - members: {type!: {const: text}, text!: *string}
        - members: {type!: {const: thinking}, thinking!: *string, signature!: *string}
        - members: {type!: {const: tool_use}, id!: *string, name!: *string, toolset_name: *string, input!: *object}
    MessageStop:
      members:
        stop_reason!: {enum: [end_turn, max_tokens, stop_sequence, tool_use, null]}
        stop_sequence!: *text
        reasoning_cut: *cut
    MessageUsage:
      members:
        input_tokens!: *count
        cache_creation_input_tokens!: *count
        cache_read_input_tokens!: *count
        output_tokens!: *count
        output_tokens_details!: {members: {thinking_tokens!: *count}}
    Message:
      allOf: [{$ref: MessageStop}]
      members:
        id!: *string
        type!: {const: message}
        role!: {const: assistant}
        model!: *string
        content!: {type: array, items: {$ref: Block}}
        usage!: {$ref: MessageUsage}
    MessageEvent:
      anyOf:
        - members: {type!: {const: message_start}, message!: {$ref: Message}}
        - members: {type!: {const: content_block_start}, index!: *count, content_block!: {$ref: Block}}
        - members:
            type!: {const: content_block_delta}
            index!: *count
            delta!:
              anyOf:
                - members: {type!: {const: text_delta}, text!: *string}
                - members: {type!: {const: thinking_delta}, thinking!: *string}
                - members: {type!: {const: signature_delta}, signature!: *string}
                - members: {type!: {const: input_json_delta}, partial_json!: *string}
        - members: {type!: {const: content_block_stop}, index!: *count}
        - members: {type!: {const: message_delta}, delta!: {$ref: MessageStop}, usage!: {$ref: MessageUsage}}
        - members: {type!: {enum: [message_stop, ping]}}
        - $ref: AnthropicError

    # Responses.
    ResponseTool:
      anyOf:
        - {allOf: [{$ref: Function}], members: {type!: {const: function}}}
        - members: {type!: {const: function}, function!: {$ref: Function}}
        - members:
            type!: {const: custom}
            name!: *name
            description: *text
            format: {type: [object, "null"], members: {definition: *text, syntax: {description: "lark or regex."}}}
        - members:
            type!: {const: namespace}
            name!: {type: string, maxLength: 256}
            tools: {type: [array, "null"], items: {members: {type!: *string}}, maxItems: 2048}
        - members: {type!: {const: tool_search}, description: *text, parameters!: *object}
        - members:
            type!: {const: mcp}
            server_label!: *string
            require_approval: {const: never}
            allowed_tools: {anyOf: [&names {type: array, items: *string}, {members: {tool_names!: *names}}]}
        - description: A built-in tool that the client runs. Any other is left out, unless a tool server has it.
          members: {type!: {type: string, not: {enum: [function, custom, namespace]}}}
    InputItem:
      anyOf:
        - members:
            type: {enum: [message, "", null]}
            role!: *role
            content: {$ref: Content}
        - members: {type: {enum: [item_reference, null]}, id!: *string}
        - members: {type!: {const: reasoning}, content: {$ref: Content}, summary: {$ref: Content}}
        - members:
            type!: {enum: [function_call, custom_tool_call, tool_search_call]}
            call_id!: *string
            name: *text
            namespace: *text
            arguments: {}
            input: *text
        - members:
            type!: {enum: [function_call_output, custom_tool_call_output]}
            call_id: *text
            output: {anyOf: [{$ref: Content}, *object]}
        - members:
            type!: {enum: [additional_tools, tool_search_output]}
            tools: &response_tools {type: [array, "null"], items: {$ref: ResponseTool}, maxItems: 2048}
        - description: Any other item reaches the model as a call, a result or text, or else becomes a placeholder.
          members:
            type!:
              type: string
              not:
                enum: [message, "", item_reference, reasoning, function_call_output, custom_tool_call_output,
                       additional_tools, tool_search_output]
    ResponseRequest:
      allOf: [{$ref: TemplateFields}, {$ref: Parameters}]
      members:
        input: {anyOf: [*text, {type: array, items: {$ref: InputItem}, maxItems: 20000}]}
        instructions: *text
        previous_response_id: *text
        tools: *response_tools
        tool_choice: {$ref: ToolChoice}
        parallel_tool_calls: *flag
        max_output_tokens: *from_1
        max_tool_calls: *from_0
        text: {type: [object, "null"], members: {format: {$ref: Format}}}
        truncation: {enum: [auto, disabled, null]}
        stream: *flag
        store: *flag
        background: *flag
        enable_response_messages: *flag
        prompt_cache_options: {type: [object, "null"], members: {prewarm: *flag}}
        metadata: *map
        prompt_cache_key: *text
        safety_identifier: *text
        user: *text
        include: {type: [array, "null"], items: *string}
        top_logprobs: *alternatives
        include_reasoning: *flag
        previous_input_messages: {type: [array, "null"], items: *object, maxItems: 20000}
        conversation: {type: "null", description: Not supported.}
        prompt: *unsupported
    OutputPart:
      anyOf:
        - members: {type!: {const: output_text}, text!: *string, annotations!: &none {const: []}, logprobs!: {type: array, items: {$ref: TokenLogprob}}}
        - members: {type!: {const: reasoning_text}, text!: *string}
    OutputItem:
      members: {id!: *string, status!: *status}
      anyOf:
        - members: {type!: {const: message}, role!: {const: assistant}, content!: &parts {type: array, items: {$ref: OutputPart}}}
        - members: {type!: {const: reasoning}, content!: *parts, summary!: *none}
        - members: {type!: {const: function_call}, call_id!: *string, name!: *string, namespace: *string, arguments!: *string}
        - members: {type!: {const: custom_tool_call}, call_id!: *string, name!: *string, namespace: *string, input!: *string}
        - members: {type!: {const: tool_search_call}, call_id!: *string, execution!: {const: client}, arguments!: *map}
        - members: {type!: {enum: [shell_call, local_shell_call]}, call_id!: *string, action!: *object}
        - members: {type!: {const: apply_patch_call}, call_id!: *string, operation!: *object}
        - members: {type!: {const: computer_call}, call_id!: *string, action: *object, actions: {type: array, items: *object}}
        - members:
            type!: {enum: [mcp_call, web_search_call, code_interpreter_call]}
            server_label!: *string
            name!: *string
            arguments!: *string
            output!: *text
            error!: {type: [object, "null"], members: {type!: {const: mcp_tool_execution_error}, content!: *string}}
            action: *object
            code: *string
            container_id: *string
            outputs: {type: array, items: {members: {type!: {const: logs}, logs!: *string}}}
    Response:
      description: It also repeats the request's settings.
      members:
        id!: *string
        object!: {const: response}
        created_at!: *integer
        completed_at: {type: [integer, "null"]}
        model!: *string
        status!: {enum: [queued, in_progress, completed, incomplete, failed, cancelled]}
        metrics: {$ref: RequestMetrics}
        output!: {type: array, items: {$ref: OutputItem}}
        error!: {type: [object, "null"], members: {code!: {const: server_error}, message!: *string}}
        incomplete_details!: {type: [object, "null"], members: {reason!: {const: max_output_tokens}}}
        reasoning_cut: *cut
        input_messages: {type: [array, "null"], items: *object}
        output_messages: {type: [array, "null"], items: *object}
        background!: *boolean
        instructions!: *text
        metadata!: *object
        parallel_tool_calls!: *boolean
        previous_response_id!: *text
        store!: *boolean
        tool_choice!: {type: [string, object]}
        tools!: {type: array, items: *object}
        user!: *text
        usage!:
          type: [object, "null"]
          members:
            input_tokens!: *count
            input_tokens_details!: {members: {cached_tokens!: *count, cache_write_tokens!: *count}}
            output_tokens!: *count
            output_tokens_details!: {members: {reasoning_tokens!: *count}}
            total_tokens!: *count
    ResponseEvent:
      members: {sequence_number!: *count}
      anyOf:
        - members: {type!: {const: keepalive}}
        - members:
            type!:
              enum: [response.created, response.queued, response.in_progress, response.completed, response.incomplete,
                     response.failed]
            response!: {$ref: Response}
        - members:
            type!: {enum: [response.output_item.added, response.output_item.done]}
            output_index!: *count
            item!: {$ref: OutputItem}
        - members: {item_id!: *string, output_index!: *count, content_index: *count}
          anyOf:
            - members: {type!: {enum: [response.content_part.added, response.content_part.done]}, part!: {$ref: OutputPart}}
            - members:
                type!:
                  enum: [response.output_text.delta, response.reasoning_text.delta,
                         response.function_call_arguments.delta, response.custom_tool_call_input.delta,
                         response.mcp_call_arguments.delta, response.code_interpreter_call_code.delta]
                delta!: *string
            - members: {type!: {enum: [response.output_text.done, response.reasoning_text.done]}, text!: *string}
            - members:
                type!: {enum: [response.function_call_arguments.done, response.mcp_call_arguments.done]}
                arguments!: *string
            - members: {type!: {const: response.custom_tool_call_input.done}, input!: *string}
            - members: {type!: {const: response.code_interpreter_call_code.done}, code!: *string}
            - members:
                type!:
                  enum: [response.mcp_call.in_progress, response.mcp_call.completed, response.mcp_call.failed,
                         response.web_search_call.in_progress, response.web_search_call.completed,
                         response.code_interpreter_call.in_progress, response.code_interpreter_call.completed]

    # Pooling.
    PoolingFields:
      members:
        model: *model
        truncate_prompt_tokens: *from_minus_1
        truncation_side: *side
        use_activation: *flag
        normalize: *flag
        dimensions: *from_1
        cache_salt: *salt
        priority: *any_int
        padding: {enum: [do_not_pad, max_length, null]}
        request_id: *text
        chat_template: *unsupported
    PoolingRequest:
      allOf: [{$ref: PoolingFields}]
      anyOf:
        - members:
            input!:
              anyOf:
                - *string
                - {type: array, items: *token, minItems: 1}
                - {type: array, items: {anyOf: [*string, {$ref: TokenIds}]}, minItems: 1, maxItems: 4096}
            add_special_tokens: *flag
        - $ref: ChatPrompt
        - allOf: [{$ref: ChatFields}]
          anyOf:
            - members: {messages!: &chats {type: array, items: {$ref: ChatMessages}, minItems: 1, maxItems: 4096}}
            - members: {input!: {anyOf: [{$ref: ChatMessages}, *chats]}}
    VectorRequest:
      allOf: [{$ref: PoolingRequest}]
      members:
        encoding_format: {enum: [float, base64, bytes, bytes_only, null]}
        endianness: {enum: [native, little, big, null]}
        embed_dtype: {enum: [float32, float16, bfloat16, fp8_e4m3, fp8_e5m2, null]}
        late_chunking_params:
          type: [object, "null"]
          members: {strategy: {enum: [fixed_tokens, null]}, chunk_size!: {type: [integer, string], pattern: *numeral, minimum: 1}}
    Text: {anyOf: [*string, {members: {text!: *string}}]}
    Texts: {anyOf: [{$ref: Text}, {type: array, items: {$ref: Text}, minItems: 1, maxItems: 4096}]}
    PairFields:
      allOf: [{$ref: PoolingFields}]
      members:
        max_tokens_per_query: *from_0
        max_tokens_per_doc: *from_0
        chat_template_kwargs: *map
        instruction: {description: "A string, for a chat template that has a place for it."}
    ScoreRequest:
      description: One query for all the documents, or one for each. Each side has several names.
      allOf:
        - $ref: PairFields
        - anyOf:
            - members: {text_1!: &side_of_pair {$ref: Texts}}
            - members: {data_1!: *side_of_pair}
            - members: {queries!: *side_of_pair}
        - anyOf:
            - members: {text_2!: *side_of_pair}
            - members: {data_2!: *side_of_pair}
            - members: {items!: *side_of_pair}
            - members: {documents!: *side_of_pair}
    RerankRequest:
      allOf: [{$ref: PairFields}]
      members: {query!: {$ref: Text}, documents!: {$ref: Texts}, top_n: *from_0, return_documents: *flag}
    Pooled: {members: {id!: *string, object!: {const: list}, created!: *integer, model!: *string, usage!: {$ref: Usage}}}

    # Speech.
    SpeechRequest:
      description: >-
        An empty field reads as absent. Not supported: hotwords, keywords, languages, include and known_speaker_names.
      members:
        file!: {type: string, format: binary, description: "wav, flac, mp3, ogg, webm or m4a."}
        model: *string
        language: *string
        to_language: {type: string, enum: [en]}
        prompt: *string
        response_format: {type: string, enum: [json, text, verbose_json, srt, vtt], default: json}
        timestamp_granularities[]: {type: array, items: {type: string, enum: [segment]}}
        stream: &switch {enum: [true, false, 1, 0]}
        stream_include_usage: *switch
        stream_continuous_usage_stats: *switch
        temperature: {type: number, minimum: 0, maximum: 2}
        top_p: {type: number, minimum: 0.000001, maximum: 1}
        top_k: {type: integer, minimum: -1, maximum: 2147483647}
        min_p: {type: number, minimum: 0, maximum: 1}
        repetition_penalty: {type: number, minimum: 0.001, maximum: 1000}
        seed: {type: integer, minimum: -2147483648, maximum: 2147483647}
        max_completion_tokens: {type: integer, minimum: 1, maximum: 2147483647}
        n: {type: integer, minimum: 1, maximum: 8}
        length_penalty: {type: number, minimum: -1.0e+30, maximum: 1.0e+30}
        presence_penalty: &form_penalty {type: number, minimum: -2, maximum: 2}
        frequency_penalty: *form_penalty
        use_beam_search: *switch
    Transcription:
      members:
        text!: *string
        usage!: {members: {type!: {const: duration}, seconds!: *count}}
        task: {enum: [transcribe, translate]}
        language: *string
        duration: *number
        segments:
          type: array
          items:
            members:
              id!: *count
              seek!: *count
              start!: *number
              end!: *number
              text!: *string
              tokens!: *integers
              temperature!: *number
              avg_logprob!: *number
              compression_ratio!: *number
              no_speech_prob!: *number
    SpeechChunk:
      members:
        id!: *string
        object!: {enum: [transcription.chunk, translation.chunk]}
        created!: *integer
        model!: *string
        choices!:
          type: array
          items: {members: {delta!: {members: {content!: *string}}, finish_reason!: {enum: [stop, length, null]}}}
        type: {enum: [transcript.text.delta, transcript.text.done]}
        delta: *string
        text: *string
        usage: {$ref: Usage}

    Model:
      members:
        id!: *string
        object!: {const: model}
        created!: *integer
        owned_by!: *string
        root!: *string
        parent!: *text
        max_model_len!: *count
        supported_tasks!: {type: array, items: *string}
        input_modalities!: {type: array, items: {enum: [text, image, audio]}}
        status!: {enum: [loaded, loading, unloaded, sleeping, failed]}
        permission!: *none
        type!: {const: model}
        display_name!: *string
        created_at!: {type: string, format: date-time}
        lifecycle!: {const: active}
        max_input_tokens!: *count
