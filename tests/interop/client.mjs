// Calls remember once for each size, on one client of the TypeScript SDK, and prints the results.
import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StreamableHTTPClientTransport } from "@modelcontextprotocol/sdk/client/streamableHttp.js";

const [url, ...sizes] = process.argv.slice(2);
const client = new Client({ name: "interop", version: "1" });
await client.connect(new StreamableHTTPClientTransport(new URL(url)));
for (const size of sizes) {
  const result = await client.callTool({ name: "remember", arguments: { fact: "x".repeat(size) } });
  console.log(JSON.stringify([result.isError, result.content[0].text]));
}
await client.close();
