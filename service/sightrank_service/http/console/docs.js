// Starts Swagger UI on the server's own schema.

const schema = await (await fetch("openapi.json")).json();

// Swagger UI fills a parameter in from its `example`, and not from its schema's `examples`.
for (const operation of Object.values(schema.paths).flatMap(Object.values)) {
  for (const parameter of operation.parameters ?? []) parameter.example ??= parameter.schema.examples?.[0];
}

/** Swagger UI sends a file that was not chosen as text, which the API refuses. */
function withoutUnchosenPicture(request) {
  if (request.body instanceof FormData && typeof request.body.get("image") === "string") request.body.delete("image");
  return request;
}

const isDeletion = (operation) => operation.get("method") === "delete";

SwaggerUIBundle({
  spec: schema,
  dom_id: "#docs",
  deepLinking: true,
  tryItOutEnabled: true,
  // The examples share one ad and one user, so they work from top to bottom only if deletions come last.
  operationsSorter: (one, other) => isDeletion(one) - isDeletion(other),
  requestInterceptor: withoutUnchosenPicture,
  validatorUrl: null, // it is on another host
});
