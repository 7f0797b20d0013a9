from pagewarden_gateway.command import gateway

gateway(prog_name="pagewarden gateway")
