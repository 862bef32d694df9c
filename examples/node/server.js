// A reward server that knows nothing of pgkq but its .proto file.
// It rewards each step for keeping the first observed number near 1.
//
//   npm install && node server.js 50051
import grpc from "@grpc/grpc-js";
import loader from "@grpc/proto-loader";
import { fileURLToPath } from "node:url";

const proto = new URL("../../protos/pgkq_protos/v1/reward.proto", import.meta.url);
const { RewardService } = grpc.loadPackageDefinition(
  loader.loadSync(fileURLToPath(proto), { enums: String }),
).pgkq.v1;

const READERS = {
  DTYPE_FLOAT32: (data, index) => data.readFloatLE(4 * index),
  DTYPE_FLOAT64: (data, index) => data.readDoubleLE(8 * index),
};

function outcome({ observations }) {
  const read = READERS[observations?.dtype];
  if (!read) return { failure: { reason: "expected floating-point observations" } };
  const [rows, ...rest] = observations.shape;
  const width = rest.reduce((a, b) => a * b, 1);
  const after = (step) => read(observations.data, (step + 1) * width);
  return { rewards: { values: Array.from({ length: rows - 1 }, (_, t) => 2 - Math.abs(after(t) - 1)) } };
}

// This reward is free to compute again. A costly one must store its outcomes by episode id.
function Score({ request: { episode } }, reply) {
  reply(null, { episodeId: episode.id, source: "near-one 1", ...outcome(episode) });
}

const server = new grpc.Server({ "grpc.max_receive_message_length": 257 * 2 ** 20 });
server.addService(RewardService.service, { Score });
server.bindAsync(`127.0.0.1:${process.argv[2] ?? 50051}`, grpc.ServerCredentials.createInsecure(), (error, port) => {
  if (error) throw error;
  console.log(`Listening at grpc://127.0.0.1:${port}`);
});
